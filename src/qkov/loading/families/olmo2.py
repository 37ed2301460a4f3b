"""OLMo 2: norms after each sublayer and none before, and a QK-norm that spans all heads."""

from dataclasses import replace

from qkov.loading.families import llama
from qkov.loading.settings import Settings
from qkov.model.config import Config

PREFIX = llama.PREFIX
read_weights = llama.read_weights


def read_config(settings: Settings) -> Config:
    settings.assume(vocab_size=50304, rms_norm_eps=1e-5)
    return replace(llama.read_config(settings), norm_before=False, norm_after=True, qk_norm="layer")
