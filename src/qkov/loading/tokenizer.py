"""A model's tokenizer and its start token."""

import os
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from qkov.errors import LoadError
from qkov.loading.files import Files, locate
from qkov.loading.settings import Settings
from qkov.text.vocabulary import Vocabulary

_ROLES = ("bos_token", "eos_token")  # the start token, then its stand-in
_END_OF_TEXT = "<|endoftext|>"


def read_vocabulary(source: Any, settings: Settings, size: int, is_required: bool) -> Vocabulary:
    tokenizer, names = read_tokenizer(source) if is_required else _find_tokenizer(source)
    return Vocabulary(size, tokenizer, start_id(tokenizer, names, settings, size))


def read_tokenizer(source: Any) -> tuple[Tokenizer, dict[str, Any]]:
    """From a hub id, a folder or a tokenizer object, with the names of its special tokens."""
    tokenizer, names = _find_tokenizer(source)
    if tokenizer is None:
        raise LoadError(f"{source} has no tokenizer.json.")
    return tokenizer, names


def _find_tokenizer(source: Any) -> tuple[Tokenizer | None, dict[str, Any]]:
    if isinstance(source, str | os.PathLike):
        source = locate(source)
    tokenizer, names = _from_files(source) if isinstance(source, Files) else _from_object(source)
    if tokenizer is not None:
        # Both are saved with a tokenizer that was used for fine-tuning, and would change the text.
        tokenizer.no_truncation()
        tokenizer.no_padding()
    return tokenizer, names


def _from_files(files: Files) -> tuple[Tokenizer | None, dict[str, Any]]:
    path, names = files.find("tokenizer.json"), files.read_json("tokenizer_config.json") or {}
    try:
        if path is None:
            return _gpt2_s_two_files(files, names), names
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig")), names
    except Exception as error:  # tokenizers raises the bare class
        raise LoadError(f"Cannot read the tokenizer {path or files.name}: {error}") from error


def _gpt2_s_two_files(files: Files, names: dict[str, Any]) -> Tokenizer | None:
    """All that older GPT-2 and GPT-Neo checkpoints have. Other classes split text differently."""
    is_plain = names.get("tokenizer_class", "GPT2Tokenizer").startswith("GPT2Tokenizer")
    if not (
        is_plain and (vocab := files.find("vocab.json")) and (merges := files.find("merges.txt"))
    ):
        return None
    tokenizer = Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    has_space = bool(names.get("add_prefix_space"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=has_space)
    if files.find("added_tokens.json") or tokenizer.token_to_id(_END_OF_TEXT) is None:
        return None
    tokenizer.add_special_tokens([_END_OF_TEXT])
    return tokenizer


def _from_object(source: Any) -> tuple[Tokenizer | None, dict[str, Any]]:
    if source is None:
        return None, {}
    backend = getattr(source, "backend_tokenizer", source)
    if not isinstance(backend, Tokenizer):
        raise LoadError(
            "tokenizer must be a hub id, a folder, a tokenizers.Tokenizer or a fast "
            f"transformers tokenizer, got {type(source).__name__}."
        )
    own_copy = Tokenizer.from_str(backend.to_str())
    return own_copy, {role: getattr(source, role, None) for role in _ROLES}


def start_id(
    tokenizer: Tokenizer | None, names: dict[str, Any], settings: Settings, size: int
) -> int | None:
    for role in _ROLES:
        name = names.get(role)
        name = name.get("content") if isinstance(name, dict) else name
        named = tokenizer.token_to_id(name) if tokenizer and isinstance(name, str) else None
        configured = settings.values.get(f"{role}_id")
        for candidate in [named, *(configured if isinstance(configured, list) else [configured])]:
            if isinstance(candidate, int) and 0 <= candidate < size:
                return candidate
    return None
