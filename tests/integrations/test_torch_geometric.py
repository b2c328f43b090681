import itertools
import pickle

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import fastcollate
from optimized import assert_equivalent
from support import assert_same, everywhere, forbid_calls, outcome

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def pyg():
    return pytest.importorskip("torch_geometric")


def assert_same_graphs(ours, theirs):
    assert (type(ours), ours.num_graphs) == (type(theirs), theirs.num_graphs)
    assert_same(ours.to_dict(), theirs.to_dict())
    assert_same([ours._slice_dict, ours._inc_dict], [theirs._slice_dict, theirs._inc_dict])
    for left, right in zip(ours.to_data_list(), theirs.to_data_list(), strict=True):
        assert type(left) is type(right)
        torch.testing.assert_close(
            *(
                {k: v for k, v in g.to_dict().items() if not isinstance(v, str)}
                for g in (left, right)
            ),
            rtol=0,
            atol=0,
        )


def edges(nodes, count, dtype=torch.int64):
    return torch.randint(max(nodes, 1), (2, count * (nodes > 0)), dtype=dtype)


ATTRIBUTES = {
    "usual": lambda n: {
        "x": torch.rand(n, 4),
        "edge_index": edges(n, 2 * n),
        "edge_attr": torch.rand(2 * n, 3),
        "y": torch.tensor([n]),
    },
    "scalars": lambda n: {
        "x": torch.rand(n),
        "y": torch.tensor(n),
        "weight": n / 3,
        "count": n,
        "name": f"g{n}",
    },
    "counted": lambda n: {"edge_index": edges(n, 3), "num_nodes": n + 2},
    "mesh": lambda n: {
        "pos": torch.rand(n, 3),
        "face": torch.randint(n, (3, 2)),
        "root_index": torch.tensor(0),
    },
    "int32": lambda n: {"x": torch.rand(n, 2).half(), "edge_index": edges(n, n % 2, torch.int32)},
    "empty": lambda n: {"x": torch.rand(n - 1, 2), "edge_index": edges(n - 1, 2)},
    "edges-only": lambda n: {"edge_index": edges(n, 3)},
    "nested": lambda n: {
        "x": torch.rand(n, 1),
        "parts": {"a": torch.rand(n)},
        "pair": [torch.rand(1), torch.rand(2)],
    },
    "batch-key": lambda n: {"x": torch.rand(n, 1), "cluster_batch": torch.arange(n) // 2},
    "clips": lambda n: {
        "x": torch.rand(n, 4, 5, 3).permute(0, 3, 1, 2),
        "edge_index": edges(n, 2),
    },
    "transposed": lambda n: {"x": torch.rand(3, n).T, "edge_index": edges(n, 4).T.contiguous().T},
}


def graphs(pyg, name="usual", kind=None):
    torch.manual_seed(0)
    return [(kind or pyg.data.Data)(**ATTRIBUTES[name](1 + n * 5 % 7)) for n in range(20)]


def stored(pyg, listed, transform=None):
    dataset = pyg.data.InMemoryDataset(transform=transform)
    dataset.data, dataset.slices = dataset.collate(listed)
    return dataset


def check(pyg, dataset, native=True, **options):
    loader = pyg.loader.DataLoader(dataset, 6, shuffle=True, **options)
    if getattr(dataset, "transform", True) is None:  # before PyG's loader has filled the cache
        unshuffled = pyg.loader.DataLoader(dataset, 6, **options)
        for ours, theirs in zip(list(fastcollate.optimize(unshuffled)), unshuffled, strict=True):
            assert_same_graphs(ours, theirs)
    return assert_equivalent(loader, assert_same_graphs, native)


@pytest.mark.parametrize(
    "options", [{}, {"follow_batch": ["x", "edge_index"]}, {"exclude_keys": ["x", "y"]}]
)
@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("name", ATTRIBUTES)
def test_batch_is_pygs(pyg, name, in_memory, options):
    dataset = stored(pyg, graphs(pyg, name)) if in_memory else graphs(pyg, name)
    check(pyg, dataset, name not in ("edges-only", "nested", "batch-key", "clips"), **options)


@pytest.mark.parametrize(
    "view",
    [
        lambda d: d,
        lambda d: d[3:15],
        lambda d: d.shuffle()[:13],
        lambda d: d[torch.arange(20) % 3 > 0],
        lambda d: Subset(d[2:], [5, 1, 7]),
    ],
)
def test_stored_graphs_are_gathered(pyg, view, monkeypatch):
    check(pyg, view(stored(pyg, graphs(pyg))))
    fast = fastcollate.optimize(pyg.loader.DataLoader(view(stored(pyg, graphs(pyg))), 6))
    forbid_calls(monkeypatch, pyg.data.InMemoryDataset.get)
    assert sum(batch.num_graphs for batch in fast) == len(fast.dataset)


EDITS = {
    "replaced": lambda dataset, i: dataset._data_list.__setitem__(i, dataset[i + 1].clone()),
    "attribute": lambda dataset, i: setattr(dataset._data_list[i], "y", torch.tensor([-1])),
    "in-place": lambda dataset, i: dataset._data_list[i].x.zero_(),
    "new-data": lambda dataset, i: setattr(dataset._data_list[i].x, "data", dataset[i].x + 1),
    "retyped": lambda dataset, i: dataset._data_list[i].apply(torch.Tensor.double, "x"),
    "store": lambda dataset, _: setattr(dataset._data, "x", dataset._data.x + 1),
    "list": lambda dataset, _: setattr(dataset, "_data_list", [g.clone() for g in dataset][::-1]),
}


@pytest.mark.parametrize("loaded", [[3], range(20)])
@pytest.mark.parametrize("edit", EDITS)
def test_graphs_in_the_cache_count_and_not_the_store(pyg, edit, loaded):
    loaders = [pyg.loader.DataLoader(stored(pyg, graphs(pyg)), 6) for _ in range(2)]
    loaders[0] = fastcollate.optimize(loaders[0])
    for loader in loaders:
        for index in loaded:
            loader.dataset[index]
        EDITS[edit](loader.dataset, 3)
    for ours, theirs in zip(*loaders, strict=True):
        assert_same_graphs(ours, theirs)


@pytest.mark.parametrize("name", ["usual", "scalars", "counted", "mesh", "int32", "empty"])
def test_store_is_still_gathered_after_a_look_at_some_graphs(pyg, name):
    dataset, reference = (stored(pyg, graphs(pyg, name)) for _ in range(2))
    assert dataset[0].keys() == dataset[9].keys()
    fast = fastcollate.optimize(pyg.loader.DataLoader(dataset, 6))
    for ours, theirs in zip(fast, pyg.loader.DataLoader(reference, 6), strict=True):
        assert_same_graphs(ours, theirs)
        assert all(x.untyped_storage().resizable() for _, x in ours if torch.is_tensor(x))
    assert sum(graph is not None for graph in dataset._data_list) == 2


def test_concatenation_and_workers(pyg):
    dataset = stored(pyg, graphs(pyg))
    check(pyg, ConcatDataset([dataset, dataset[4:9]]))
    fast = check(pyg, dataset, num_workers=2)
    assert len(pickle.loads(pickle.dumps(fast.dataset))) == 20


def test_transform_runs_for_each_graph_also_if_set_later(pyg):
    dataset = stored(pyg, graphs(pyg, "mesh"))
    loader = pyg.loader.DataLoader(dataset, 6)
    fast = fastcollate.optimize(loader)
    dataset.transform = pyg.transforms.Center()
    assert_same_graphs(next(iter(fast)), next(iter(loader)))
    check(pyg, stored(pyg, graphs(pyg, "mesh"), pyg.transforms.RandomJitter(0.1)))


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("step", [lambda n: n + 1, lambda n: torch.tensor([[n], [2 * n]])])
def test_subclass_says_how_to_shift_and_join(pyg, step, in_memory):
    class Own(pyg.data.Data):
        def __inc__(self, key, value, *args, **kwargs):
            return step(len(self.x)) if key == "edge_index" else 0

        def __cat_dim__(self, key, value, *args, **kwargs):
            return None if key == "y" else super().__cat_dim__(key, value, *args, **kwargs)

    listed = graphs(pyg, kind=Own)
    check(pyg, stored(pyg, listed) if in_memory else listed, follow_batch=["y"])


@pytest.mark.parametrize("in_memory", [False, True])
def test_heterogeneous_graphs(pyg, in_memory):
    listed = [
        pyg.data.HeteroData(atom={"x": g.x}, atom__to__atom={"edge_index": g.edge_index})
        for g in graphs(pyg)
    ]
    check(pyg, stored(pyg, listed) if in_memory else listed, native=False)


def test_graphs_inside_other_samples(pyg):
    samples = [{"pair": (graph, graph), "label": 0.5} for graph in graphs(pyg)]

    def compare(ours, theirs):
        assert_same(ours["label"], theirs["label"])
        assert type(ours["pair"]) is type(theirs["pair"])
        assert_same_graphs(ours["pair"][1], theirs["pair"][1])

    assert_equivalent(pyg.loader.DataLoader(samples, 6), compare)


@everywhere
def test_stack_takes_graphs(pyg, run):
    listed = graphs(pyg)
    batch, labels = run([(graph, 1) for graph in listed])
    assert_same_graphs(batch, pyg.data.Batch.from_data_list(listed))
    assert labels.tolist() == [1] * 20


def test_graphs_that_do_not_batch_give_pygs_error(pyg):
    listed = graphs(pyg)
    listed[1].x = listed[1].x[:, :2]
    loader = pyg.loader.DataLoader(listed, 6)
    assert outcome(list, fastcollate.optimize(loader)) == outcome(list, loader)


def test_batches_and_the_store_share_nothing(pyg):
    loader = pyg.loader.DataLoader(stored(pyg, graphs(pyg)), 1)
    first, second, *_ = fastcollate.optimize(loader)
    first.x.zero_()
    first.extra = 1
    assert "extra" not in second
    assert next(iter(loader)).x.all()


def doubling_x(function):
    def patched(*arguments, **options):
        batch = function(*arguments, **options)
        batch.x = batch.x * 2
        return batch

    return patched


PATCHES = {
    "collater": lambda pyg: (pyg.loader.dataloader.Collater, "__call__", doubling_x),
    "batch": lambda pyg: (pyg.data.Batch, "from_data_list", doubling_x),
    "shift": lambda pyg: (pyg.data.Data, "__inc__", lambda _: lambda *_, **__: 0),
}


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("patch", PATCHES)
def test_patch_after_the_first_batch_counts(pyg, patch, in_memory, monkeypatch):
    listed = graphs(pyg)
    loader, other = (
        pyg.loader.DataLoader(stored(pyg, listed) if in_memory else listed, 6) for _ in range(2)
    )
    next(iter(fast := fastcollate.optimize(other)))
    owner, name, change = PATCHES[patch](pyg)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    for ours, theirs in zip(fast, loader, strict=True):
        assert_same_graphs(ours, theirs)


STORE_EDITS = {
    "private": EDITS["store"],
    "in-place": lambda dataset, _: dataset._data.x.add_(1),
    "whole": lambda dataset, _: setattr(dataset, "_data", dataset._data.clone().apply(abs)),
    "public": lambda dataset, _: setattr(dataset.data, "x", dataset._data.x + 1),
}


@pytest.mark.parametrize("batches", [1, 4])
@pytest.mark.parametrize("edit", STORE_EDITS)
def test_graphs_that_were_loaded_outlast_a_change_to_the_store(pyg, edit, batches):
    listed = [graph.apply(torch.neg, "x") for graph in graphs(pyg)]
    loaders = [pyg.loader.DataLoader(stored(pyg, listed), 6) for _ in range(2)]
    loaders[0] = fastcollate.optimize(loaders[0])
    for loader in loaders:
        list(itertools.islice(loader, batches))
        STORE_EDITS[edit](loader.dataset, None)
    for ours, theirs in zip(*loaders, strict=True):
        assert_same_graphs(ours, theirs)


def test_explain_names_the_attribute_that_sends_graphs_one_by_one(pyg, capsys):
    listed = [graph.update({"tags": {"a": torch.ones(1)}}) for graph in graphs(pyg)]
    fastcollate.optimize(pyg.loader.DataLoader(stored(pyg, listed), 6), explain=True)
    assert "one by one, because attribute 'tags' is not a tensor" in capsys.readouterr().out
