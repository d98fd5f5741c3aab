import collections
import functools
import io
import json
import sys
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import qhtjax as qht
from qhtjax.operators import destroy, fock, sigma_minus, sigma_x
from tests.support import KEY, atom, random_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.qht"


def assert_identical(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert type(a) is type(b)
        if isinstance(a, jax.Array) and jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            assert a.dtype == b.dtype
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if eqx.is_array(a):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        else:
            assert repr(a) == repr(b)


def network(seed, width=4, **options):
    return eqx.nn.MLP("scalar", 1, width, 1, key=jax.random.key(seed), **options)


def test_every_kind_of_value_comes_back_bit_for_bit(path):
    values = np.random.default_rng(0).normal(size=(2, 3))
    types = "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int8", "bool"
    tree = {
        "python": [
            0.1,
            -0.0,
            float("nan"),
            float("-inf"),
            10**30,
            1e-320,
            1 - 2j,
            False,
            "ä",
            None,
        ],
        "numpy": (np.float32(0.1), np.float64(0.1), np.array(2), values.T, values[:0]),
        "jax": [jax.device_put(values.astype(jnp.dtype(name))) for name in types],
        "keys": {1: KEY, 2: jax.random.key(0, impl="rbg")},
        "empty": ([], (), {}),
    }
    qht.save(path, tree)
    assert_identical(qht.load(path), tree)
    assert_identical(qht.load(path, like=tree), tree)


def test_64_bits_survive_where_jax_has_32(path):
    qht.save(path, jnp.array([0.1]))
    with jax.enable_x64(False):
        loaded = qht.load(path, like=np.zeros(1, np.float32))
    assert loaded.dtype == np.float64 and loaded[0] == 0.1


def test_models_of_every_kind_load_without_a_template(path):
    flip = qht.FiniteStateController(settings=[[0.5j], [-0.5]], transitions=[[1], [0]], initial=1)
    pulsed = qht.Modulated(np.arange(3.0), sigma_x) + sigma_x
    lossy = [qht.Counter(scipy.sparse.csr_array(destroy(20)))]
    tree = [
        random_model(0, 3, "hHc"),
        qht.QuantumModel(
            hamiltonian=pulsed,
            initial=[1, 0],
            detectors=[qht.Adaptive([qht.Counter(sigma_minus)], flip)],
        ),
        qht.QuantumModel(initial=fock(20, 1), detectors=lossy, truncated=[18, 19]),
        qht.scenarios.force_detection(),
        qht.scenarios.blinking_emitter(),
        qht.MixtureModel([atom(1), atom(2)]),
        qht.DiscreteModel(kraus=[np.diag([1, 0.6]), np.diag([0, 0.8])], initial=[0, 1]),
        qht.Axis(-1, 1, 10),
        qht.Record(dt=0.1, increments=[0.2, 0.3], start=2),
        qht.Splitting(substeps=3),
        qht.GaussianState(np.zeros(1), np.eye(1)),
    ]
    qht.save(path, tree)
    assert_identical(qht.load(path), tree)
    assert_identical(qht.load(path, like=tree), tree)


def test_a_template_gives_the_code_and_the_file_the_numbers(path):
    def state(seed):
        weights = eqx.filter(network(seed), eqx.is_array)
        extra = collections.OrderedDict(b=seed, a=0.5 * seed)
        return network(seed), optax.adam(0.1).init(weights), extra

    qht.save(path, state(1))
    assert_identical(qht.load(path, like=state(2)), state(1))
    assert_identical(qht.load(path, like=eqx.filter_eval_shape(lambda: state(2))), state(1))
    with pytest.raises(ValueError, match="`0` is a MLP, and files hold no code. Pass `like=`"):
        qht.load(path)


def controller(transitions):
    return qht.FiniteStateController(settings=[[1.0], [2.0]], transitions=transitions)


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        (lambda: (np.zeros(3), np.zeros(4)), r"shape \(3,\) in the file, but .* \(4,\) in `like`"),
        (lambda: ([1, 2], [1]), "a list of 2 in the file, but a list of 1"),
        (lambda: ({"a": 1}, {"b": 1}), r"dict with \['a'\] in the file"),
        (lambda: ([None], [1.0]), "`0` is None in the file, but a number"),
        (lambda: (atom(1), atom(1, detector=qht.Counter)), "`detectors/0` is a qhtjax.Homodyne"),
        (lambda: (controller([[1], [0]]), controller([[1], [1]])), "`transitions/1/0` is 0 in"),
        (lambda: (network(0), network(0, activation=jnp.tanh)), "relu in the file, but .* tanh"),
    ],
)
def test_a_template_of_another_structure_is_refused(path, trees, message):
    saved, like = trees()
    qht.save(path, saved)
    with pytest.raises(ValueError, match=message):
        qht.load(path, like=like)


def _scaled(rate, time):
    return rate * time


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: lambda time: rate * time,
        lambda rate: lambda time, rate=rate: rate * time,
        lambda rate: (lambda inner: lambda time: inner(time))(lambda time: rate * time),
        lambda rate: (lambda table: lambda time: table["k"][0] * time)({"k": np.full(2, rate)}),
        lambda rate: functools.partial(_scaled, rate),
        lambda rate: jax.jit(lambda time: rate * time),
        lambda rate: eval("lambda time: rate * time", {"rate": rate}),
    ],
)
def test_a_function_that_hides_a_fitted_number_is_never_silently_swapped(path, make):
    qht.save(path, qht.Modulated(make(1.25), sigma_x))
    assert qht.load(path, like=qht.Modulated(make(1.25), 0 * sigma_x)).operator[0, 1] == 1
    with pytest.raises(ValueError, match="`coefficient` is a function that read"):
        qht.load(path, like=qht.Modulated(make(1.0), sigma_x))


def test_a_cut_or_changed_file_never_gives_other_values(path):
    tree = {"rates": np.array([0.1, 0.2]), "phase": 0.3}
    qht.save(path, tree)
    whole = path.read_bytes()
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="damaged, cut short"):
            qht.load(path)
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 9]) + whole[place + 1 :])
        try:
            assert_identical(qht.load(path), tree)  # as when only a date has changed
        except ValueError as error:
            assert "damaged" in str(error)


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for each, content in members.items():
            archive.writestr(each, change(content) if each == name else content)


def test_other_files_and_versions_are_named_as_such(path):
    with path.open("wb") as file:
        np.savez(file, increments=np.zeros(3))
    with pytest.raises(ValueError, match="not written by `qht.save`"):
        qht.load(path)
    qht.save(path, 1, overwrite=True)
    rewrite(path, "tree.json", lambda text: json.dumps(json.loads(text) | {"version": 2}))
    with pytest.raises(ValueError, match="version 2 of the format"):
        qht.load(path)


def test_loading_unpickles_and_imports_nothing(path):
    objects = io.BytesIO()
    np.save(objects, np.array([{}, {}]), allow_pickle=True)
    qht.save(path, np.zeros(2))
    rewrite(path, "0.npy", lambda _: objects.getvalue())
    with pytest.raises(ValueError, match="allow_pickle=False"):
        qht.load(path)
    for name in (b"colorsys.Axis", b"qhtjax.simulate", b"qhtjax.Path"):
        qht.save(path, qht.Axis(0, 1, 10), overwrite=True)
        rewrite(path, "tree.json", lambda text, name=name: text.replace(b"qhtjax.Axis", name))
        before = set(sys.modules)
        with pytest.raises(ValueError, match="hold no code|does not have"):
            qht.load(path)
        assert set(sys.modules) == before


def test_a_refused_save_leaves_the_old_file(path):
    qht.save(path, 1)
    with pytest.raises(ValueError, match="exists already"):
        qht.save(path, 2)
    with pytest.raises(ValueError, match="`a/1` is a set, which cannot be saved"):
        qht.save(path, {"a": [1, {2}]}, overwrite=True)
    with pytest.raises(ValueError, match="only the shape"):
        qht.save(path, [np.ones(2), jax.ShapeDtypeStruct((2,), float)], overwrite=True)
    with pytest.raises(ValueError, match="outside `jit`"):
        jax.eval_shape(lambda x: qht.save(path, x, overwrite=True), 1.0)
    assert qht.load(path) == 1 and list(path.parent.iterdir()) == [path]
