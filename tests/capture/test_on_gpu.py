"""What only a GPU can show. It needs no package but torch, Triton, NumPy and pytest."""

import time

import pytest
import torch

from numscope.capture import Capture, MemorySink
from numscope.capture.scores import sampling
from numscope.capture.taps import rearranged
from numscope.cli.demo.model import ByteLlama
from numscope.config.settings import Settings
from numscope.kernels.selection import backend_for
from tests.capture import graphed
from tests.kernels.engines import REFERENCE, assert_same_record, engine_named, heavy_tailed
from tests.products import FORMS, random

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]


def run(captured, **more):
    torch.manual_seed(0)
    model, sink = ByteLlama().cuda(), MemorySink()
    optimizer, tokens = torch.optim.SGD(model.parameters(), 0.1), torch.randint(256, (2, 64)).cuda()
    settings = Settings(store=sink, every=1, raw=True, strict=True, **more)
    with Capture([model], settings if captured else None) as cap:
        for step in range(3):
            # The first step checks each kernel, and waits for it. After that nothing may wait.
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            try:
                with (
                    torch.autocast("cuda", torch.bfloat16),
                    torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
                ):
                    loss = model(tokens).float().square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                cap.log(loss=loss)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    return list(model.parameters()), sink


def test_capture_keeps_the_bits_never_waits_and_is_right():
    (plain, _), (captured, sink) = run(False), run(True)
    assert all(map(torch.equal, plain, captured))
    assert (sink.events, sum(scalar.name == "loss" for scalar in sink.scalars)) == ([], 3)
    assert backend_for(plain[0].device).fallbacks == []
    last = [r for r in sink.tensors if r.site.step == 2 and r.site.module == "layers.3.mlp.up_proj"]
    assert len(last) == 8
    for record in last:
        x = torch.from_numpy(record.raw).view(getattr(torch, record.summary.dtype))
        x = x.reshape(record.summary.shape)
        assert_same_record(record.summary, REFERENCE.summarize(x), sums=1e-9)
        for error in record.errors:
            wanted = REFERENCE.measure(x, error.recipe, -1 if error.axis is None else error.axis)
            assert error.error_energy == pytest.approx(wanted.error_energy, rel=1e-9)


def test_watching_and_scoring_keep_the_bits_and_never_wait():
    (plain, _), (watched, sink) = run(False), run(True, watch=True, sensitivity=True)
    assert all(map(torch.equal, plain, watched))
    assert sink.events == []
    assert {score.step for score in sink.sensitivity if score.score > 0} == {0, 1, 2}
    [norm] = [s.value for s in sink.scalars if (s.name, s.step) == ("grad_norm", 2)]
    rows = [r.summary.l2 for r in sink.tensors if (r.site.role, r.site.step) == ("param_grad", 2)]
    assert norm == pytest.approx(sum(l2**2 for l2 in rows) ** 0.5, rel=1e-5)


def test_scores_from_the_kernels_are_those_from_torchs_ops(monkeypatch):
    _, fused = run(True)
    monkeypatch.setattr(sampling, "backend_for", lambda _: REFERENCE.backend)
    _, plain = run(True)
    assert fused.sensitivity
    for got, wanted in zip(fused.sensitivity, plain.sensitivity, strict=True):
        for name in ("score", "signal", "gradient_energy"):
            assert getattr(got, name) == pytest.approx(getattr(wanted, name), rel=1e-3, abs=0)
    assert backend_for(torch.empty(1).cuda().device).fallbacks == []


@pytest.mark.parametrize("part", graphed.HIDDEN)
def test_cuda_graphs_are_recorded_as_without_capture_and_their_layers_missed(part):
    model, sink = graphed.model_on("cuda"), MemorySink()
    settings = Settings(store=sink, every=1, watch=True, strict=True)
    # torch asks that the steps before a recording run on a stream of their own.
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        plain = graphed.train(graphed.model_on("cuda"), part)
        with Capture([model], settings) as cap:
            assert all(map(torch.equal, graphed.train(model, part, log=cap.log), plain))
    graphed.check(sink, part)


def test_the_writer_does_not_fail_a_long_recording():
    sink, x = MemorySink(), torch.ones(256, 256, device="cuda")
    with Capture([graphed.model_on("cuda")], Settings(store=sink, strict=True)) as cap:
        for _ in range(256):
            cap.record("x", x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="global"):
            # The writer wakes several times, and has records to fetch.
            time.sleep(1)
            doubled = 2 * x
        graph.replay()
    assert torch.equal(doubled, x + x)
    assert [record.summary.amax for record in sink.tensors] == [1] * 256


@pytest.mark.parametrize("name", ["patch embedding", "conv3d", "einsum into heads"])
def test_a_convolution_or_an_einsum_keeps_the_bits_and_never_waits(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(rearranged, "MIN_PIECE", 1)
    form, sink = FORMS[name], MemorySink()
    model, x = form.build().cuda(), random(0, 8, *form.x_shape[1:]).cuda().requires_grad_()

    def gradients():
        return torch.autograd.grad(model(x).square().sum(), (x, model.weight))

    plain = gradients()
    with Capture([model], Settings(store=sink, every=1, strict=True)):
        gradients()
        torch.cuda.set_sync_debug_mode("error")
        try:
            captured = gradients()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, captured, plain))
    assert sink.missed == []
    assert {score.gemm for score in sink.sensitivity if score.score} == {"fprop", "dgrad", "wgrad"}


def test_indices_past_32_bits():
    engine, row = engine_named("triton"), heavy_tailed(1, 2**15)
    x = row.cuda().expand(2**17 + 1, -1).contiguous()
    x[-1] *= 2
    summary, error = engine.summarize(x), engine.measure(x, "mxfp4")
    assert (summary.fingerprint.numel, summary.amax) == (x.numel(), 2 * row.abs().max().item())
    assert error.underflows == len(x) * REFERENCE.measure(row, "mxfp4").underflows
