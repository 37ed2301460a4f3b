import pytest
import torch
from dense import assert_close
from hypothesis import given
from hypothesis import strategies as st

from qkov import LowRank, QkovError, TooLargeError
from qkov.linalg.products import ACTIVATIONS, gram, linear
from qkov.linalg.topk import row_ceilings, row_maxima

sizes = st.integers(1, 7)
batches = st.sampled_from([(), (2,), (2, 3)])


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.fixture(params=[False, True], ids=["default", "onednn"])
def back_end(request, monkeypatch):
    """Both routes, whichever this processor prefers."""
    monkeypatch.setattr("qkov.linalg.products._PREFERS_ONEDNN", request.param)
    if not request.param:
        monkeypatch.setattr("qkov.linalg.products._HAS_ONEDNN", False)


def pair(batch, rows, inner, columns, seed=0):
    left, right = draw(*batch, rows, inner, seed=seed), draw(*batch, inner, columns, seed=seed + 1)
    return LowRank(left, right), left @ right


@given(batches, sizes, sizes, sizes)
def test_reductions_match_dense(batch, rows, inner, columns):
    m, dense = pair(batch, rows, inner, columns)
    assert m.shape == dense.shape
    assert_close(m.dense(), dense)
    assert_close(m.T.dense(), dense.mT)
    assert_close((-2 * m).dense(), -2 * dense)
    assert_close(m.norm(), torch.linalg.matrix_norm(dense), 1e-6)
    assert_close(m.diagonal(), dense.diagonal(0, -2, -1))
    u, s, vh = m.svd()
    assert_close(u * s[..., None, :] @ vh, dense)
    assert_close(s, torch.linalg.svdvals(dense)[..., : s.shape[-1]])
    assert_close(u.mT @ u, torch.eye(s.shape[-1]).expand(*batch, -1, -1))


@given(batches, sizes, sizes, sizes, sizes)
def test_products_match_dense_and_stay_narrow(batch, rows, inner, middle, other_inner):
    a, dense_a = pair(batch, rows, inner, middle)
    b, dense_b = pair((), middle, other_inner, 5, seed=2)
    for product in (a @ b, a @ dense_b, dense_a @ b):
        assert_close(product.dense(), dense_a @ dense_b)
    assert (a @ b).inner == min(inner, other_inner)
    assert_close(a @ draw(middle), dense_a @ draw(middle))
    assert_close(draw(rows) @ a, draw(rows) @ dense_a)


@given(batches, sizes, sizes)
def test_spectrum_has_the_power_sums_of_the_dense_matrix(batch, n, inner):
    m, dense = pair(batch, n, inner, n)
    assert m.eigenvalues().shape == (*batch, inner)
    assert_close(m.trace(), dense.diagonal(0, -2, -1).sum(-1))
    for power in (1, 2, 3):
        expected = dense.matrix_power(power).diagonal(0, -2, -1).sum(-1)
        assert_close((m.eigenvalues() ** power).sum(-1).real, expected, 1e-7)


@given(st.sampled_from([3, 255, 256, 2567, 6400]), st.integers(1, 12), st.booleans(), batches)
def test_topk_is_exact(columns, k, largest, batch):
    m, dense = pair(batch, 9, 4, columns)
    values, indices = m.topk(min(k, columns), largest=largest)
    expected = dense.topk(min(k, columns), largest=largest)
    assert_close(values, expected.values)
    assert torch.equal(indices, expected.indices)


def test_topk_finds_neighbours_and_the_last_columns_across_row_blocks():
    right = torch.arange(5003.0)[None]
    values, indices = LowRank(torch.ones(2000, 1), right).topk(15)
    assert indices.unique(dim=0).tolist() == [list(range(5002, 4987, -1))]
    assert torch.equal(values, indices.float())


def test_topk_gives_distinct_columns_among_ties():
    _, indices = LowRank(torch.zeros(3, 2), torch.zeros(2, 5003)).topk(5)
    assert [len(set(row)) for row in indices.tolist()] == [5, 5, 5]


def test_indexing():
    m, dense = pair((2, 3), 5, 2, 6)
    assert_close(m[1, -1].dense(), dense[1, -1])
    assert_close(m[:, 0, 1:3].dense(), dense[:, 0, 1:3])
    assert_close(m[0, 0][-1].dense(), dense[0, 0, -1:])
    assert_close(m[0, 0][torch.tensor([4, 0]), [1, 2, 3]].dense(), dense[0, 0, [4, 0], 1:4])
    assert_close(m[..., -2].dense(), dense[..., -2:-1])


def test_norm_of_rank_deficient_and_cancelling_factors():
    column = draw(6, 1)
    left = torch.stack([torch.zeros(6, 2).double(), column.expand(6, 2), draw(6, 2)])
    right = torch.cat([draw(1, 4), -draw(1, 4)])
    assert_close(LowRank(left, right).norm(), torch.linalg.matrix_norm(left @ right), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(dtype):
    m = LowRank(300 * torch.eye(2, dtype=dtype), 256 * torch.eye(2, dtype=dtype))
    assert m.eigenvalues().real.tolist() == [76800, 76800]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: LowRank(draw(3, 2), draw(3, 2)), "inner dimensions"),
        (lambda: LowRank(draw(3), draw(3, 2)), "matrices"),
        (lambda: LowRank(draw(2, 3, 2), draw(3, 2, 2)), "leading axes"),
        (lambda: LowRank(draw(3, 2), draw(2, 4)).trace(), "square"),
        (lambda: LowRank(draw(3, 2), draw(2, 4)).topk(5), "only 4 columns"),
        (lambda: LowRank(draw(3, 2) * torch.nan, draw(2, 3)).eigenvalues(), "NaN"),
    ],
)
def test_bad_input(act, message):
    with pytest.raises(QkovError, match=message):
        act()


def test_a_vocabulary_sized_dense_matrix_is_refused():
    with pytest.raises(TooLargeError, match=r"10\.0 GB"):
        LowRank(torch.ones(50_000, 1), torch.ones(1, 50_000)).dense()


@pytest.mark.parametrize("layout", ["rows", "columns", "slice"])
def test_large_float32_products_match_float64_and_keep_gradients(layout, back_end):
    wide = draw(300, 900).float()
    weight = {"rows": wide, "columns": wide.T.contiguous().T, "slice": wide[:, 300:600]}[layout]
    x, bias = draw(300, 2, 64).float().permute(1, 2, 0), draw(weight.shape[1], 2).float()[:, 0]
    assert_close(linear(x, weight, bias), x.double() @ weight.double() + bias, 1e-3)
    linear(x.requires_grad_(), weight, bias).sum().backward()
    assert_close(x.grad[0, 0], weight.double().sum(1), 1e-3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_activations_match_float64(activation, back_end):
    x, weight = draw(400, 64) / 4, draw(64, 400, seed=1)
    fused = linear(x.float(), weight.float(), None, activation)
    assert_close(fused, ACTIVATIONS[activation](x @ weight), 1e-5)


@pytest.mark.parametrize("shift", [0, 30, -30])
def test_screening_in_half_precision_never_changes_the_answer(shift, back_end, monkeypatch):
    """A shift makes all entries nearly equal, or all negative, where a screen can prove nothing."""
    monkeypatch.setattr("qkov.linalg.topk.is_fast_at_bfloat16", lambda device: True)
    left, right = draw(900, 8).float(), draw(8, 6007, seed=1).float()
    left[:, 0], right[0] = shift, 30
    values, columns = LowRank(left, right).topk(5)
    dense = left.double() @ right.double()
    assert_close(values, dense.topk(5).values, 1e-3)
    assert_close(values, dense.gather(1, columns), 1e-3)
    slack = row_ceilings(left, right) - dense.amax(1).clamp(min=0)
    largest_possible = left.norm(dim=1) * right.norm(dim=0).max()
    assert slack.min() > 0
    assert (slack / largest_possible).max() < 2**-5  # three roundings to 8 bits, either way


@pytest.mark.parametrize("n_rows", [0, 1, 2500])
def test_row_maxima_over_several_tiles(n_rows, back_end):
    left, right = draw(n_rows, 8).abs(), -draw(8, 5000, seed=1).abs()
    assert_close(row_maxima(left.float(), right.float()), (left @ right).amax(1), 1e-4)


def test_a_gram_matrix_in_bands_and_blocks():
    x = draw(900, 500)
    assert_close(gram(x.float().split(400)), x.T @ x, 1e-3)
