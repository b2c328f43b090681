"""The stand-in catches the mistakes that the other `cuda` tests count on it to catch."""

import ctypes
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stand_in import counters, stand_in_only
from support import Forked, python_command, row

pytestmark = [pytest.mark.cuda, stand_in_only]

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # cudaStreamCaptureMode
INITIALIZATION_ERROR, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 3, 900, 901


@pytest.fixture
def runtime():
    library = ctypes.CDLL(None)
    yield library
    library.cudaGetLastError()


@pytest.mark.parametrize("pinned", [False, True])
def test_only_a_copy_from_pinned_memory_sees_a_later_edit(pinned):
    source = row(0).pin_memory() if pinned else row(0)
    copy = source.to("cuda", non_blocking=True)
    source += 1
    assert torch.equal(copy.cpu(), row(int(pinned)))


def test_registered_memory_let_go_too_early_delivers_its_next_contents():
    source, cudart = row(0), torch.cuda.cudart()
    assert int(cudart.cudaHostRegister(source.data_ptr(), source.nbytes, 0)) == 0
    copy = source.to("cuda", non_blocking=True)
    source += 1
    arrived = copy.cpu()
    assert int(cudart.cudaHostUnregister(source.data_ptr())) == 0
    assert torch.equal(arrived, row(1))


@pytest.mark.parametrize("waits", [False, True])
def test_another_streams_copy_is_seen_only_after_a_wait(waits):
    torch.cuda.empty_cache()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        copy = row(0).pin_memory().to("cuda", non_blocking=True)
    copied = side.record_event()
    if waits:
        torch.cuda.current_stream().wait_event(copied)
    assert not copied.query()
    assert torch.equal(copy.cpu(), row(0)) == waits
    assert copied.query() == waits
    side.synchronize()


def test_polling_an_event_comes_to_an_end():
    torch.cuda._sleep(1)
    event = torch.cuda.current_stream().record_event()
    assert any(event.query() for _ in range(10_000))


def test_graph_replays_its_copies():
    source, destination = row(1).cuda(), row(0).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        destination.copy_(source)
    assert torch.equal(destination.cpu(), row(0))
    graph.replay()
    assert torch.equal(destination.cpu(), row(1))


@pytest.mark.parametrize(
    ("capture_mode", "same_thread", "caller_mode", "survives"),
    [
        (GLOBAL, True, GLOBAL, False),
        (GLOBAL, True, THREAD_LOCAL, False),
        (GLOBAL, True, RELAXED, True),
        (GLOBAL, False, GLOBAL, False),
        (GLOBAL, False, THREAD_LOCAL, True),
        (THREAD_LOCAL, True, GLOBAL, False),
        (THREAD_LOCAL, False, GLOBAL, True),
        (RELAXED, True, GLOBAL, True),
    ],
)
def test_unsafe_call_during_a_capture(runtime, capture_mode, same_thread, caller_mode, survives):
    def query():
        mode = ctypes.byref(ctypes.c_int(caller_mode))
        runtime.cudaThreadExchangeStreamCaptureMode(mode)
        status = runtime.cudaEventQuery(ctypes.c_void_p(event.cuda_event))
        runtime.cudaThreadExchangeStreamCaptureMode(mode)
        return status

    (event := torch.cuda.current_stream().record_event()).synchronize()
    stream, graph = ctypes.c_void_p(torch.cuda.Stream().cuda_stream), ctypes.c_void_p()
    assert runtime.cudaStreamBeginCapture(stream, capture_mode) == 0
    with ThreadPoolExecutor() as pool:
        queried = query() if same_thread else pool.submit(query).result()
    ended = runtime.cudaStreamEndCapture(stream, ctypes.byref(graph))
    runtime.cudaGraphDestroy(graph)
    assert (queried, ended) == ((0, 0) if survives else (CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED))


def test_calls_from_other_threads_are_counted(runtime):
    before = counters().calls_off_main_thread
    runtime.cudaDeviceSynchronize()
    with ThreadPoolExecutor() as pool:
        pool.submit(runtime.cudaDeviceSynchronize)
    assert counters().calls_off_main_thread == before + 1


def test_forked_child_cannot_use_the_runtime(runtime):
    assert runtime.cudaDeviceSynchronize() == 0
    assert Forked(lambda: runtime.cudaDeviceSynchronize() == INITIALIZATION_ERROR).finish()


def test_unregistering_with_a_copy_in_flight_aborts():
    code = """
        import ctypes, resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        runtime, size = ctypes.CDLL(None), ctypes.c_size_t(64)
        host, device = ctypes.create_string_buffer(64), ctypes.c_void_p()
        runtime.cudaMalloc(ctypes.byref(device), size)
        runtime.cudaHostRegister(host, size, 0)
        runtime.cudaMemcpyAsync(device, host, size, 1, None)
        runtime.cudaHostUnregister(host)
    """
    done = subprocess.run(python_command(code), capture_output=True, text=True, timeout=60)
    assert done.returncode == -signal.SIGABRT
    assert "unregistered with a copy in flight" in done.stderr
