import functools
import pickle
import shutil
from unittest import mock

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from toy import history

from neuralwx import UserError
from neuralwx.configuration import load_config
from neuralwx.experiments.text import sample
from neuralwx.experiments.text.attention import causal_attention, rotated
from neuralwx.experiments.text.corpus import PADDING, Pages, Windows, read_corpus
from neuralwx.experiments.text.dropout import dropout
from neuralwx.experiments.text.generation import generate
from neuralwx.experiments.text.model import LanguageModel
from neuralwx.parallel.mesh import create_mesh
from neuralwx.training.checkpoints import Checkpoints
from neuralwx.training.run_folder import RunFolder
from neuralwx.training.runs import load_model
from neuralwx.training.state import TrainState

TEXT = "the cat sat on the mat, and the café shut.\n" * 600
IDS = np.random.default_rng(0).integers(300, size=1000)


def train(workdir, path, *overrides, devices=1):
    flags = [f"--config.{x}" for x in (f"data.path={path}", *overrides)]
    config = load_config("text:tiny", flags)
    mesh = functools.partial(create_mesh, devices=jax.devices()[:devices])
    with mock.patch("neuralwx.training.runs.create_mesh", mesh):
        config.experiment(config, RunFolder(workdir, config))
    return workdir


@pytest.fixture(scope="module")
def text_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "cat.txt"
    path.write_bytes(TEXT.encode())
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory, text_path):
    return train(tmp_path_factory.mktemp("run"), text_path, "steps=80")


@pytest.fixture(scope="module")
def random_model():
    """With weights large enough that every token and position matters."""
    options = LanguageModel.Options(8, width=16, layers=2, heads=2, dropout=0.5)
    facts = {"is_text": False, "vocabulary_size": 50}
    model = nnx.eval_shape(
        lambda: LanguageModel(options, facts, dtype=jnp.float32, rngs=nnx.Rngs(0))
    )
    graphdef, shapes = nnx.split(model)
    rng = np.random.default_rng(0)

    def draw(x):
        noise = rng.normal(size=x.shape).astype(np.float32)
        return jax.device_put(noise if x.ndim > 1 else 1 + noise / 9)

    return nnx.merge(graphdef, jax.tree.map(draw, shapes))


@nnx.jit
def logits_of(model, tokens, keys=None):
    return model(tokens, keys)


def test_it_learns_a_text_and_recites_it(run):
    model = load_model(run, LanguageModel, weights="best")
    assert generate(model, "the cat", 60, temperature=0) == TEXT[:66]


def test_perplexity_is_the_exponential_of_the_mean_loss_of_the_whole_last_tenth(run):
    tokens = np.frombuffer(TEXT.encode(), np.uint8).astype(int)
    held_out = tokens[len(tokens) * 9 // 10 - 1 :]
    inputs = np.pad(held_out[:-1], (0, -(len(held_out) - 1) % 16)).reshape(-1, 16)
    logits = logits_of(load_model(run, LanguageModel), inputs).reshape(-1, 256)
    losses = -jax.nn.log_softmax(logits)[np.arange(len(held_out) - 1), held_out[1:]]
    last = history(run, "eval_ema")[-1]
    assert last["examples"] == 2  # Of unequal size.
    assert last["loss"] == pytest.approx(float(losses.mean()), rel=1e-4)
    assert last["perplexity"] == pytest.approx(np.exp(last["loss"]))


def test_the_best_weights_load_after_a_nan_score_and_a_worse_one(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    best, parts = Checkpoints(run).best_step(), Checkpoints(run).latest_whole()[1]
    spoilt = jax.tree.map(np.zeros_like, TrainState(**parts))
    for step, score in ((81, np.nan), (82, 9.0), (83, 8.0)):
        checkpoints = Checkpoints(run)  # As on resuming.
        checkpoints.save(step, spoilt, {}, lookback=False)
        checkpoints.set_score(step, score)
        checkpoints.close()
    assert best == 80 and not load_model(run, LanguageModel).embedding[...].any()
    loaded = load_model(run, LanguageModel, weights="best")
    np.testing.assert_array_equal(loaded.embedding[...], parts["ema"]["embedding"])


@pytest.mark.slow
def test_token_ids_train_alike_on_two_devices_and_in_microbatches(tmp_path, capsys):
    np.save(path := tmp_path / "ids.npy", IDS.astype(np.uint16))
    one = train(tmp_path / "one", path, "steps=3", "log_every=1")
    flags = "steps=3", "log_every=1", "microbatch_size=2"
    two = train(tmp_path / "two", path, *flags, devices=2)
    for first, second in zip(history(one), history(two), strict=True):
        assert second == pytest.approx(first, rel=1e-3)
    assert history(one)[0]["perplexity"] == pytest.approx(IDS.max() + 1, rel=0.1)
    with pytest.raises(UserError, match="--prompt=5,17,2"):
        sampled(capsys, f"--model={one}", "--prompt=words")
    words = sampled(capsys, f"--model={one}", "--prompt=7, 299", "--length=3").split(
        ","
    )
    assert words[:2] == ["7", "299"] and len(words) == 5


def sampled(capsys, *arguments):
    sample.FLAGS.unparse_flags()
    sample.FLAGS(["sample", *arguments])
    sample.main()
    return capsys.readouterr().out


def test_the_command_prints_what_python_gives(run, capsys):
    flags = f"--model={run}", "--prompt=the café", "--seed=3", "--temperature=2"
    model = load_model(run, LanguageModel)
    expected = generate(model, "the café", temperature=2.0, seed=3)
    assert sampled(capsys, *flags) == expected + "\n"
    assert generate(model, "the café", temperature=2.0, seed=4) != expected


@pytest.mark.parametrize("known", [1, 5, 8, 13])
def test_the_cache_draws_what_the_plain_form_does_past_the_context(random_model, known):
    tokens = (IDS[:known] % 50).tolist()
    cached = generate(random_model, tokens, 25, seed=1)
    first = max(known - 8, 0)
    for _ in range(25):
        if len(tokens) - first > 8:
            first = len(tokens) - 4
        window = np.pad(tokens[first:], (0, 8 - len(tokens[first:])))
        logits = logits_of(random_model, window[None])[0, len(tokens) - first - 1]
        key = jax.random.fold_in(jax.random.key(1), len(tokens))
        tokens.append(int(jax.random.categorical(key, logits)))
    assert cached.tolist() == tokens and len(set(tokens)) > 5


def test_top_k_draws_among_the_likeliest(random_model):
    logits = logits_of(random_model, np.full((1, 8), 3))[0, 0]
    options = {"temperature": 100.0, "top_k": 3}
    drawn = {generate(random_model, [3], 1, seed=n, **options)[1] for n in range(40)}
    assert drawn == set(np.argsort(np.asarray(logits))[-3:])


@pytest.mark.parametrize("prompt", ["words", [], [50], [-1], [0.5]])
def test_a_bad_prompt_is_refused(random_model, prompt):
    with pytest.raises(UserError, match="prompt"):
        generate(random_model, prompt)


def test_attention_is_the_plain_softmax_and_sees_only_distances():
    query, key, value = jnp.float32(
        np.random.default_rng(0).normal(size=(3, 2, 2, 7, 8))
    )
    places = np.arange(7)

    @jax.jit
    def attend(shift):
        pair = rotated(query, places + shift), rotated(key, places + shift)
        return causal_attention(*pair, value, places, 20.0), pair

    ours, pair = attend(0)
    arrays = (x.swapaxes(1, 2) for x in (*pair, value))
    plain = jax.nn.dot_product_attention(*arrays, scale=20.0, is_causal=True)
    np.testing.assert_allclose(ours, plain.swapaxes(1, 2), atol=1e-5)
    np.testing.assert_allclose(attend(9)[0], ours, atol=1e-4)


def test_dropout_has_its_rate_and_no_pattern():
    seeds = jax.random.bits(jax.random.key(0), (4,), jnp.uint32)
    x = np.asarray(jax.jit(dropout, static_argnums=1)(jnp.ones((4000, 64)), 0.2, seeds))
    assert set(np.unique(x)) == {0, 1.25} and x.mean() == pytest.approx(1, abs=0.005)
    for shift in (1, 2, 64, 64000):  # To the next features, token and example.
        assert abs(np.corrcoef(x.ravel(), np.roll(x.ravel(), shift))[0, 1]) < 0.01


def test_dropout_acts_only_in_training_and_follows_the_example(random_model):
    tokens, keys = (
        np.tile(IDS[:8] % 50, (3, 1)),
        jax.vmap(jax.random.key)(np.array([1, 2, 1])),
    )
    calm = logits_of(random_model, tokens, keys)
    (model := nnx.clone(random_model)).train()
    noisy = logits_of(model, tokens, keys)
    assert np.allclose(calm[0], calm[1], atol=1e-4)
    assert np.allclose(noisy[0], noisy[2], atol=1e-4)
    assert not np.allclose(noisy[0], noisy[1], atol=0.1)


@pytest.mark.parametrize("size, context", [(2, 4), (9, 4), (5000, 7), (4097, 4096)])
def test_windows_stay_inside_and_pages_score_each_token_once(size, context):
    tokens = np.arange(size)
    pages = Pages(tokens, context)
    targets = np.concatenate([pages[i][:, 1:].ravel() for i in range(len(pages))])
    assert targets[targets != PADDING].tolist() == list(range(1, size))
    if size > context:
        windows = Windows(tokens, context)
        assert windows[len(windows) - 1].tolist() == list(range(size))[-context - 1 :]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_as_the_clean_one(tmp_path, text_path, encoding):
    (path := tmp_path / "a [1].txt").write_bytes(
        TEXT.replace("\n", "\r\n").encode(encoding)
    )
    assert str(read_corpus(str(path))) == str(read_corpus(str(text_path)))


def test_a_url_reads_as_the_file(text_path):
    fsspec.filesystem("memory").pipe("/cat.txt", TEXT.encode())
    assert str(read_corpus("memory://cat.txt")) == str(read_corpus(str(text_path)))
    with pytest.raises(UserError, match=r"Cannot read memory://dog\.txt"):
        read_corpus("memory://dog.txt")


def test_a_file_for_evaluation_is_never_trained_on(tmp_path):
    for name, ids in {"a": [1, 2], "b": [3, 4], "c": [[5, 6]]}.items():
        np.save(tmp_path / name, ids)
    corpus = read_corpus(f"{tmp_path}/*.npy", f"{tmp_path}/./b.npy")
    assert (corpus.train.tolist(), corpus.held_out.tolist()) == ([1, 2, 5, 6], [3, 4])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


def cut_short(path):
    np.save(path, IDS)
    path.write_bytes(path.read_bytes()[:-100])


BAD_FILES = {
    "empty.txt": (lambda path: path.write_text(""), "is empty"),
    "empty.npy": (lambda path: np.save(path, []), "is empty"),
    "short.txt": (lambda path: path.write_text("To be, or not"), "model.context, 16"),
    "latin.txt": (lambda path: path.write_text(TEXT, "latin-1"), "not UTF-8.* byte 35"),
    "ids.bin": (lambda path: (IDS % 99).tofile(path), "zero bytes"),
    "objects.npy": (lambda path: np.save(path, np.array([Trap()])), "pickled objects"),
    "pickle.npy": (lambda path: path.write_bytes(pickle.dumps(Trap())), "pickle"),
    "cut.npy": (cut_short, "cut short"),
    "floats.npy": (lambda path: np.save(path, IDS / 2), "float64"),
    "table.npy": (lambda path: np.save(path, IDS.reshape(10, -1)), "one axis"),
    "negative.npy": (lambda path: np.save(path, IDS - 100), "from -100"),
    "huge.npy": (lambda path: np.save(path, IDS << 40), "must be from 0"),
    "folder": (lambda path: path.mkdir(), "is a folder"),
    "absent.txt": (lambda path: None, "does not exist"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_and_nothing_is_written(tmp_path, name):
    write, cause = BAD_FILES[name]
    write(tmp_path / name)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        train(tmp_path / "run", tmp_path / name)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "flag", ["model.heads=3", "model.dropout=1", "data.stride=0", "data.path="]
)
def test_a_bad_flag_is_named(tmp_path, text_path, flag):
    with pytest.raises(UserError, match=flag.partition("=")[0]):
        train(tmp_path, text_path, flag)


def test_a_fine_tune_refuses_the_other_kind_of_token(run, tmp_path):
    np.save(tmp_path / "ids", IDS)
    with pytest.raises(UserError, match="init_from was trained on text"):
        train(tmp_path / "run", tmp_path / "ids.npy", f"init_from={run}")


@pytest.mark.slow
def test_small_reaches_its_loss_on_shakespeare(tmp_path, command, shared):
    path = shared("data/text/tinyshakespeare.txt")
    flags = "--config=text:small", f"--config.data.path={path}", f"--workdir={tmp_path}"
    assert command("train", *flags).returncode == 0
    assert history(tmp_path, "eval_ema")[-1]["loss"] <= 1.60
