"""Each private name does what we rely on it for."""

import multiprocessing
import os
import queue
import re
import signal
import threading
import time
from multiprocessing import resource_tracker
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import data as stock
from torch.utils._python_dispatch import TorchDispatchMode

import fastcollate
from fastcollate._compat import (
    accelerator,
    attribute,
    collation,
    eager,
    fetching,
    libraries,
    loaders,
    modes,
    processes,
    tensors,
    transforms,
    worker_pool,
)
from support import eventually, linux_only, run_python


def test_private_names_are_used_nowhere_else():
    package = Path(fastcollate.__file__).parent
    pattern = re.compile(r"\b(torch|sys|multiprocessing)(\.\w+)*\._[A-Za-z]|from torch\S* import _")
    for path in package.rglob("*.py"):
        code = re.sub(r'"[^"\n]*"', "", path.read_text("utf-8"))
        assert "_compat" in path.parts or not pattern.search(code), path


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        raise NotImplementedError


class Operators(TorchDispatchMode):
    __torch_dispatch__ = Functions.__torch_function__


@pytest.mark.parametrize("context", [Functions, Operators, forward_ad.dual_level])
def test_modes_are_noticed_and_can_be_hidden(context):
    assert not modes.torch_is_watching()
    with context():
        assert modes.torch_is_watching()
        with modes.unwatched():
            assert torch.ones(1).item() == 1


@pytest.mark.filterwarnings("ignore")
def test_tracer_and_profiler_are_noticed():
    seen = []
    torch.jit.trace(lambda x: seen.append(modes.torch_is_watching()) or x, torch.ones(1))
    with torch.autograd.profiler.profile():
        assert modes.is_profiling()
    assert (seen[0], modes.is_profiling()) == (True, False)


def test_subclass_can_be_disabled():
    class Tagged(torch.Tensor):
        pass

    tagged = torch.ones(1).as_subclass(Tagged)
    with modes.subclasses_disabled():
        assert type(tagged + 1) is torch.Tensor


def test_tensors_whose_bytes_are_not_their_values():
    reasons = []
    for transform in (torch.vmap, torch.func.functionalize):
        transform(lambda x: reasons.append(tensors.why_not_plain(x)) or x)(torch.ones(2))
    assert reasons == ["function transform"] * 2
    assert tensors.why_not_plain(torch._efficientzerotensor(1)) == "zero tensor"
    assert tensors.why_not_plain(torch.ones(1)) is None
    assert tensors.direct == hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


def test_shared_storage():
    storage = tensors.new_shared_storage(100)
    assert (storage.is_shared(), storage.nbytes()) == (True, 100)


def test_handlers_are_those_that_default_collate_uses(monkeypatch):
    for item in (torch.ones(1), np.ones(1), np.int8(1), 1.5, 1, "a", b"a", {}):
        assert collation.registered_handler(item) is None
    monkeypatch.setitem(collation.HANDLERS, set, handler := lambda batch, collate_fn_map: "sets")
    assert (stock.default_collate([{1}]), collation.registered_handler({1})) == ("sets", handler)


class Asking:
    def __len__(self):
        return 1

    def __getitems__(self, indices):
        return fetching.receiving_collate_fn(self) == (bool, False)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Asking(), stock.Subset(stock.Subset(Asking(), [0]), [0])])
@pytest.mark.parametrize("kind", [stock.DataLoader, fastcollate.DataLoader])
def test_dataset_can_tell_which_collate_function_gets_its_result(kind, dataset, workers):
    assert list(kind(dataset, collate_fn=bool, num_workers=workers)) == [True]
    assert not dataset.__getitems__([0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
def test_under_torchdata_too(workers):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    assert list(kind(Asking(), collate_fn=bool, num_workers=workers)) == [True]


class Counting(stock.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(3))


def test_fetchers():
    assert fetching.make_fetcher("abc", True, tuple, False).fetch([2, 0]) == ("c", "a")
    fetcher = fetching.make_fetcher(Counting(), True, tuple, True)
    assert fetcher.fetch([None] * 2) == (0, 1)
    with pytest.raises(StopIteration):
        fetcher.fetch([None] * 2)


def test_a_streams_place_can_be_seen():
    fetcher = loaders.fetcher_of(iter(stock.DataLoader(Counting(), 2)))
    assert next(fetching.stream_of(fetcher)) == 0
    assert (fetcher.fetch([None] * 2).tolist(), fetching.has_ended(fetcher)) == ([1, 2], False)
    with pytest.raises(StopIteration):
        fetcher.fetch([None] * 2)
    assert fetching.has_ended(fetcher)


def test_fetcher_asks_for_its_collate_function_after_loading():
    events = []

    class Logged:
        def __getitem__(self, index):
            events.append("load")

    fetcher = fetching.make_fetcher(Logged(), True, lambda _: events.append("collate"), False)
    assert fetching.fetch_noting_collation(fetcher, [0, 1], lambda: len(events)) == (None, 2)
    assert events == ["load", "load", "collate"]


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_of_a_module_are_seen(hook):
    step = torch.nn.Identity()
    assert not any(getattr(step, name) for name in transforms.CALL_ATTRIBUTES)
    getattr(step, hook)(print)
    assert any(getattr(step, name) for name in transforms.CALL_ATTRIBUTES)
    with getattr(torch.nn.modules.module, hook.replace("register", "register_module"))(print):
        assert any(transforms.GLOBAL_HOOKS)


def test_what_a_v2_transform_derives_and_draws():
    v2 = pytest.importorskip("torchvision.transforms.v2", exc_type=ImportError)
    assert getattr(v2.Pad(1, fill=7), transforms.FILL) == {"others": 7}
    crop = v2.RandomResizedCrop(2, scale=(1, 1), ratio=(1, 1))
    assert getattr(crop, transforms.LOG_RATIO).tolist() == [0, 0]
    drawn = transforms.parameter_function(crop)([torch.zeros(3, 5, 5)])
    assert drawn == {"top": 0, "left": 0, "height": 5, "width": 5}


def test_pillow_pastes_into_an_array():
    image = pytest.importorskip("PIL.Image").linear_gradient("L").convert("RGB")
    assert transforms.paste_into_array(image, (7, 3), (2, 1))[..., 2].tolist() == [[7], [8]]


def test_loaders_state():
    source = stock.DataLoader(Counting(), 2)
    assert (loaders.reported_length(source), len(source)) == (None, 2)
    assert loaders.reported_length(source) == 3
    assert loaders.index_sampler(source) is source.batch_sampler
    assert list(loaders.stock_loader(Counting(), [[0, 0]] * 9, True, collate_fn=sum)) == [1, 2]
    assert list(loaders.stock_loader("abc", [2, 0], False, collate_fn=str.upper)) == ["C", "A"]


@pytest.mark.cuda
@pytest.mark.parametrize("pin_memory", [False, True])
def test_collate_function_and_receiving_thread_can_tell_that_the_loader_pins(pin_memory):
    def collate(samples):
        return Arrival() if stock.get_worker_info() else fetching.loader_pins()

    for workers in (0, 1):
        source = stock.DataLoader(
            [1], collate_fn=collate, pin_memory=pin_memory, num_workers=workers
        )
        assert list(source) == [pin_memory]


class Arrival:
    def __reduce__(self):
        return fetching.on_pin_thread, ()


def test_pin_step_calls_a_batchs_own_method():
    class Batch:
        def pin_memory(self):
            return "pinned"

    assert loaders.pin_batch({"x": [Batch()]}) == {"x": ["pinned"]}
    assert not accelerator.in_bad_fork()


@pytest.mark.parametrize("abruptly", [False, True])
def test_worker_pool_runs_tasks_and_stops(abruptly):
    dismissed, before = set(), set(multiprocessing.active_children())
    pool = worker_pool.WorkerPool(dismissed, lambda wrapper: wrapper.exc_type)
    pool.start(
        loaders.stock_loader("ab", (), False, num_workers=1, prefetch_factor=2, collate_fn=str)
    )
    (worker,) = set(multiprocessing.active_children()) - before
    for index, expected in ((1, "b"), (2, IndexError)):
        pool.send(0, ("key", index), index)
        assert pool.receive() == (("key", index), expected)
    pool.kill([worker], 5) if abruptly else pool.stop()
    assert (dismissed, worker.exitcode) == ({0}, 0)


@linux_only
def test_worker_pool_is_not_watched_by_torchs_signal_handler():
    dismissed, before = set(), set(multiprocessing.active_children())
    pool = worker_pool.WorkerPool(dismissed, repr)
    pool.start(
        loaders.stock_loader("ab", (), False, num_workers=1, prefetch_factor=2, timeout=0.01)
    )
    (worker,) = set(multiprocessing.active_children()) - before
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        pool.receive()
    assert not dismissed
    pool.kill([worker], 5)


def test_queue_internals():
    channel, errors = multiprocessing.Queue(1), queue.SimpleQueue()
    processes.on_unsendable(channel, lambda error, message: errors.put(type(error)))
    processes.prepare_to_close(channel)
    channel.put(threading.Lock())
    assert errors.get(timeout=30) is TypeError
    channel.put("first", timeout=30)
    assert processes.pipe_of(channel)[0].recv() == "first"
    processes.note_message_read(channel)
    before = set(threading.enumerate())
    channel.put_nowait(bytes(1 << 22))  # which fills the pipe
    processes.close_queue(channel, 0.2)
    assert len(before - set(threading.enumerate())) == 1


def test_queue_that_its_feeder_is_closing_is_not_closed_again():
    channel, closers = multiprocessing.Queue(), []
    reader = processes.pipe_of(channel)[0]
    close = reader._close
    reader._close = lambda: (closers.append(threading.get_ident()), time.sleep(0.2), close())
    processes.prepare_to_close(channel)
    channel.put("task")
    processes.close_queue(channel, 0.05)
    channel.join_thread()
    assert eventually(lambda: reader.closed)
    assert len(closers) == 1


@linux_only
def test_managers_and_the_resource_tracker_are_found():
    with multiprocessing.Manager() as manager:
        manager.list()
        assert manager.address in processes.manager_addresses()
    assert resource_tracker.getfd() == processes.resource_tracker_descriptor()


def test_settings_reach_a_child(monkeypatch):
    monkeypatch.setitem(processes.inherited_settings(), "probe", 1)
    assert multiprocessing.Process()._config["probe"] == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_tensordict_attributes():
    make, x = pytest.importorskip("tensordict").TensorDict, torch.ones(2)
    assert libraries.tensordict_entries([make({"x": x})])[0]["x"] is x
    for options in ({"batch_size": []}, {"device": "cpu"}, {"names": ["a"]}):
        differing = [make({"x": x}, [2]), make({"x": x}, **{"batch_size": [2]} | options)]
        assert libraries.tensordict_entries(differing) is None


def test_mode_sees_pad_sequence_and_can_tell_default_collates_own_call():
    seen = {}

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen[func] = collation.called_by_default_collate()
            return func(*args, **kwargs or {})

    with Noting():
        stock.default_collate([torch.ones(1)])
        torch.nn.utils.rnn.pad_sequence([torch.ones(1)])
    assert (seen[torch.stack], seen[collation.pad_sequence]) == (True, False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_hugging_face_row_mapping():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": [5, 6, 7]})
    assert libraries.row_mapping(dataset) is None
    assert libraries.row_mapping(dataset.select([2, 0])).column(0).to_pylist() == [2, 0]
    names = libraries.HUGGING_FACE_STATE
    before = [getattr(dataset, name) for name in names]
    other = dataset.select([2, 0]).add_column("y", [1, 2]).select([1, 0])
    other.set_format("torch", ["x"], output_all_columns=True, dtype=torch.int8)
    assert all(getattr(other, name) != value for name, value in zip(names, before, strict=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_graph_internals():
    pytest.importorskip("torch_geometric")
    from fastcollate._integrations.torch_geometric import _CHECK

    assert _CHECK.passes(None)


def test_missing_attribute_names_the_feature():
    with pytest.raises(fastcollate.CollateError, match=r"resuming needs object\._state"):
        attribute(object(), "_state", "resuming")


@pytest.mark.slow
def test_an_optimizer_imports_the_compiler():
    printed = run_python(f"""
        import sys, torch
        torch.optim.Adam([torch.ones(1)])
        print({modes.COMPILER_MODULE!r} in sys.modules)
    """)
    assert printed == "True"


@pytest.mark.slow
@linux_only
def test_any_one_name_may_be_missing():
    names = fastcollate._compat.NAMES
    printed = run_python(f"""
        import os, pkgutil, warnings, torch
        warnings.simplefilter("ignore")
        resolve, samples = pkgutil.resolve_name, [(torch.ones(9000) * i, i, "a") for i in range(4)]
        for name in {names!r}:
            if os.fork():
                assert os.wait()[1] == 0, name
                continue
            pkgutil.resolve_name = lambda n: resolve(n + "_gone" * (n == name))
            import fastcollate as fc
            def right(batch): return batch[0][:, 0].tolist() == batch[1].tolist() == [0, 1, 2, 3]
            assert right(fc.stack(samples)) and right(fc.pad(samples))
            for workers in (0, 1):
                options = dict(batch_size=4, collate_fn=fc.stack, num_workers=workers)
                stock = torch.utils.data.DataLoader(fc.BatchDataset(samples), **options)
                assert all(map(right, stock))
                try:
                    assert all(map(right, fc.DataLoader(samples, **options)))
                except fc.CollateError as error:
                    assert name.replace(":", ".") in str(error)
            os._exit(0)
        print("all")
    """)
    assert printed == "all"


def test_torchs_iterator_loads_a_batch_without_its_next():
    iterator = iter(stock.DataLoader(range(3), 2))
    assert isinstance(iterator, loaders.BaseIterator)
    assert loaders.BaseIterator is not object
    load = loaders.batch_loader_of(iterator)
    assert (load().tolist(), load().tolist()) == ([0, 1], [2])
    with pytest.raises(StopIteration):
        load()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decorate", [eager.eager, eager._wrapped])
def test_compiler_traces_neither_an_eager_function_nor_what_it_calls(decorate):
    def helper(x):
        return x + torch.compiler.is_dynamo_compiling()

    @decorate
    def entry(x):
        return helper(x) + torch.compiler.is_dynamo_compiling()

    for _ in range(2):
        assert torch.compile(lambda x: entry(x * 2), backend="eager")(torch.ones(())) == 2
        torch.compiler.reset()


def test_callers_are_found_past_the_wrapper_for_an_older_torch():
    class Asking:
        @eager._wrapped
        def __getitems__(self, indices):
            return [fetching.receiving_collate_fn(self)[0]]

    assert next(iter(stock.DataLoader(Asking(), batch_sampler=[[0]], collate_fn=tuple))) == (tuple,)
