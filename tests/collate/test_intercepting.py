"""A user's own collate function, under `optimize`."""

import functools

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import fastcollate
from fastcollate._compat import tensors
from optimized import assert_equivalent
from support import Counts, assert_same, outcome


def optimized(function):
    return fastcollate.optimize(DataLoader([], collate_fn=function)).collate_fn


def even(dtype=torch.float32):
    return list(torch.arange(4 * 300 * 100).view(4, 300, 100).to(dtype))


def ragged(dtype=torch.float32):
    return [sample[: 300 - 7 * n] for n, sample in enumerate(even(dtype))]


NATIVE = {
    "stack": (torch.stack, even),
    "stack-keywords": (lambda s: torch.stack(tensors=tuple(s), dim=0), even),
    "stack-dim": (lambda s: torch.stack(s, 1), even),
    "cat": (torch.cat, ragged),
    "cat-dim": (lambda s: torch.concat(s, dim=-1), even),
    "pad": (lambda s: pad_sequence(s, True, -1.5), ragged),
    "pad-time-first": (pad_sequence, ragged),
    "default_collate": (lambda s: default_collate([{"x": x} for x in s])["x"], even),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bfloat16])
@pytest.mark.parametrize("name", NATIVE)
def test_large_copies_go_to_our_buffers(name, dtype):
    function, samples = NATIVE[name][0], NATIVE[name][1](dtype) * 2
    counted = Counts()
    assert_same(optimized(function)(samples), function(samples))
    assert counted.allocated >= 1


def mixed(samples):
    batch = default_collate(samples)
    weight = torch.rand(())
    return batch.mul_(weight).add_(batch.roll(1, 0), alpha=1 - weight)


@pytest.mark.parametrize("workers", [0, 2])
def test_mixing_needs_no_rewrite(workers):
    counted = Counts()
    assert_equivalent(DataLoader(even() * 3, 4, True, collate_fn=mixed, num_workers=workers))
    assert counted.allocated >= 1


def images(memory_format):
    return [torch.rand(2, 3, 90, 90).contiguous(memory_format=memory_format) for _ in range(4)]


LEFT_TO_TORCH = {
    "promotion": lambda s: torch.stack([s[0].double(), *s]),
    "gradient": lambda s: torch.stack([x.clone().requires_grad_() for x in s]),
    "subclass": lambda s: torch.stack([torch.nn.Parameter(x, False) for x in s]),
    "channels-last": lambda _: torch.cat(images(torch.channels_last)),
    "channels-last-later": lambda _: torch.cat(
        images(torch.contiguous_format) + images(torch.channels_last)
    ),
    "stacked-channels-last": lambda _: torch.stack([torch.rand(200, 200, 3).permute(2, 0, 1)] * 4),
    "empty-vector": lambda s: torch.cat([*s, torch.empty(0)]),
    "interleaved": lambda s: torch.stack(s, -1),
    "axis": lambda s: torch.concatenate(s, axis=1),
    "out": lambda s: [torch.stack(s, out=(out := torch.empty(4, 300, 100))) is out, out][1],
    "meta": lambda s: torch.stack([x.to("meta") for x in s]).new_ones(1, device="cpu"),
    "autocast": torch.autocast("cpu")(lambda s: torch.stack([x.bfloat16() for x in s] * 2)),
    "ragged": lambda _: torch.stack(ragged()),
    "other-width": lambda s: torch.cat([s[0], s[1][:, 1:], *s]),
    "no-such-dim": lambda s: torch.cat(s, 2),
    "no-tensors": lambda _: torch.stack([]),
    "fill-overflows": lambda _: pad_sequence(ragged(torch.int16) * 2, True, 1e9),
}


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_unusual_calls_give_what_torch_gives(name):
    results = []
    for function in (LEFT_TO_TORCH[name], optimized(LEFT_TO_TORCH[name])):
        torch.manual_seed(0)
        result = outcome(function, even())
        if isinstance(result, torch.Tensor):
            result = result.stride(), result.requires_grad, result.detach().contiguous()
        results.append(result)
    assert_same(*results)


def test_mode_ends_with_the_call_even_after_an_error():
    with pytest.raises(ZeroDivisionError):
        optimized(lambda _: 1 / 0)([])
    counted = Counts()
    torch.stack(even())
    assert counted.allocated == 0
    fastcollate.stack(even())
    assert counted.allocated == 1


def test_our_own_functions_stay_native_inside():
    counted = Counts()
    assert_same(optimized(lambda s: fastcollate.stack(s))(even()), torch.stack(even()))
    assert (counted.allocated, fastcollate.stats()["fallbacks"]) == (1, {})


def test_mode_pauses_where_it_does_not_pay_and_comes_back():
    watched = []

    def collate(samples):
        watched.append(torch.overrides.has_torch_function(samples))
        return torch.stack(samples)

    function, counted = optimized(collate), Counts()
    for _ in range(50):
        function([torch.ones(2)])
    assert (sum(watched), counted.fallbacks("collate function left as it is")) == (3, 1)
    samples = even()
    for _ in range(50):
        function(samples)
    assert all(watched[-20:])


ATTENTION = {
    "encoder": lambda model, x, mask: model(x, src_key_padding_mask=mask),
    "layer": lambda model, x, mask: model.layers[0](x, src_key_padding_mask=mask),
    "forward": lambda model, x, mask: model.layers[0].forward(x),
    "heads": lambda model, x, mask: model.layers[0].self_attn(x, x, x, need_weights=False)[0],
    "under-a-mode": lambda model, x, mask: under_a_mode(model, x, None, mask),
}


def under_a_mode(function, *arguments):
    with torch.device("cpu"):
        return function(*arguments)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_keeps_its_fused_path_in_any_batch(name):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 1).eval()

    @torch.no_grad()
    def collate(samples):
        batch = pad_sequence(samples, batch_first=True)
        return ATTENTION[name](model, batch, batch[..., 0] == 0) if len(batch) > 1 else batch

    samples = [torch.rand(n, 32) + 1 for n in (20, 50)]
    for function in (optimized(collate), optimized(functools.partial(optimized(collate)))):
        for batch in (samples[:1], samples, samples):
            assert_same(function(batch), collate(batch))
    assert not torch.overrides.has_torch_function(samples)


def test_nothing_is_intercepted_if_our_tensors_could_not_grow(monkeypatch):
    monkeypatch.setattr(tensors, "growable", False)
    counted = Counts()
    assert_same(optimized(torch.stack)(even()), torch.stack(even()))
    assert (counted.allocated, counted.fallbacks("collate function left as it is")) == (0, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_compiled_function_inside():
    joined = torch.compile(lambda samples: torch.cat(samples) + 1, fullgraph=True, backend="eager")
    assert_same(optimized(lambda samples: joined(samples))(even()), torch.cat(even()) + 1)


@pytest.mark.parametrize("shape", [(6, 3, 70, 70), (6, 1, 140, 140), (1, 3, 200, 200)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.roll(1, 0).mul_(0.3).add_(x.mul(0.7)),
        lambda x: (0.3 * x + torch.roll(x, shifts=-8, dims=0) * 0.7, x.roll(6, 0), x.roll(1)),
        lambda x: (x.clone().resize_(9, 3, 200, 200).zero_(), torch.clone(x.half()) * 0.1, x * 2),
        lambda x: x.requires_grad_().clone().mul(0.5).roll(1, 0).grad_fn.name(),
    ],
)
def test_mixing_a_batch_gives_torchs_result(shape, memory_format, mix):
    batch = torch.rand(shape).contiguous(memory_format=memory_format)
    loader = DataLoader([batch], collate_fn=lambda samples: mix(samples[0].detach()))
    assert_same(list(fastcollate.optimize(loader)), list(loader))
