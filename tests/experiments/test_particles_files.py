import json
import struct

import fsspec
import h5py
import numpy as np
import pytest

from neuralwx import UserError
from neuralwx.experiments.particles.data import DataOptions, load_data
from neuralwx.experiments.particles.files import read_scenes
from neuralwx.experiments.particles.fluid import WALL, simulated_fluid
from neuralwx.experiments.particles.scenes import Scene, Windows, hold_out


def walk(seed=0, frames=9, particles=4, axes=2):
    steps = np.random.default_rng(seed).normal(0, 0.01, (frames, particles, axes))
    return (0.5 + steps.cumsum(axis=0)).astype(np.float32)


def field(number, content):
    size, length = len(content), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def checksum(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def record(frames, types):
    def feature(array):
        return field(1, field(1, array.tobytes()))

    def entry(name, value):
        return field(1, field(1, name) + field(2, value))

    context = entry(b"key", field(3, field(1, b"\x07")))
    context += entry(b"particle_type", feature(np.int64(types)))
    listed = b"".join(field(1, feature(frame)) for frame in frames)
    return framed(field(1, context) + field(2, entry(b"position", listed)))


def write(path, scenes):
    arrays = {
        f"{index:05}/{name}": np.asarray(x)
        for index, scene in enumerate(scenes)
        for name, x in zip(("position", "particle_type"), scene, strict=True)
    }
    if path.suffix == ".tfrecord":
        path.write_bytes(b"".join(record(*scene) for scene in scenes))
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def load(folder, metadata=None, **options):
    if metadata is not None:
        (folder / "metadata.json").write_text(json.dumps(metadata))
    return load_data(DataOptions(str(folder), **options))


@pytest.mark.parametrize("suffix", ["tfrecord", "h5", "npz"])
@pytest.mark.parametrize("axes", [2, 3])
def test_each_format_gives_the_same_scenes(tmp_path, suffix, axes):
    scenes = [(walk(n, 7 + n, n, axes), np.arange(n) % 6) for n in (1, 40, 5)]
    read = read_scenes(write(tmp_path / f"a.{suffix}", scenes))
    for scene, (positions, types) in zip(read, scenes, strict=True):
        np.testing.assert_array_equal(scene.positions[:], positions)
        np.testing.assert_array_equal(scene.types, types)


def test_any_cut_or_changed_byte_of_a_record_is_refused(tmp_path):
    whole, path = record(walk(particles=1), [5]), tmp_path / "a.tfrecord"
    for place in range(1, len(whole)):
        path.write_bytes(whole + whole[:place])
        with pytest.raises(UserError, match=r"a.tfrecord \(record 2\) is cut short"):
            read_scenes(path)
        changed = whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :]
        path.write_bytes(whole + changed)
        with pytest.raises(UserError, match=r"record 2\) fails its checksum"):
            read_scenes(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not an uncompressed TFRecord"),
        (framed(b"\xff\xff"), "is not a trajectory"),
        (record(walk(), [5] * 3), "is not a trajectory"),
        (record([*walk(), walk()[0, :2]], [5] * 4), "is not a trajectory"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "train.tfrecord").write_bytes(content)
    with pytest.raises(UserError, match=f"train.tfrecord.*{message}"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
def test_half_a_file_is_refused(tmp_path, name):
    path = write(tmp_path / name, [(walk(), 5)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"gns_data": np.array([{"x": 1}])}, "pickled"),
        ({"x": walk()}, "no array named position"),
        ({"position": walk()[0]}, r"shape \(4, 2\)"),
        ({"position": walk(frames=6)}, "6 frames, but needs 7"),
        ({"position": walk()}, "holding out 1 stretch"),
        ({"position": walk() * np.nan}, "NaN"),
        ({"position": walk(), "particle_type": [5, 5]}, "4 particles, but types"),
        ({"position": walk(), "particle_type": 0.5}, "whole numbers"),
        ({"position": walk(frames=70), "particle_type": 3}, "only walls"),
        ({"a_position": walk(), "b_position": walk(axes=3)}, "is not 2-D"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=f"a.npz.*{message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    "metadata",
    [
        {"dim": 3},
        {"bounds": [[1, 0], [0, 1]]},
        {"vel_std": [1]},
        {"acc_std": "high"},
        {"default_connectivity_radius": 0},
        {"periodic_boundary_conditions": [True, False]},
        [1],
    ],
)
def test_bad_metadata_is_refused(tmp_path, metadata):
    write(tmp_path / "a.npz", [(walk(), 5)] * 2)
    with pytest.raises(UserError, match=r"metadata\.json"):
        load(tmp_path, metadata)


def test_what_is_missing_is_measured_on_free_training_particles(tmp_path):
    positions, types = walk(frames=150, particles=20), np.repeat([5, 3], [17, 3])
    write(tmp_path / "train.npz", [(positions, types)])
    write(tmp_path / "valid.npz", [(100 * walk(1), 5)])
    write(tmp_path / "test.npz", [(np.nan * walk(2), 5)])
    world = load(tmp_path, {"vel_mean": [1, 2]}).measure()
    velocities = np.diff(np.float64(positions[:, :17]), axis=0)
    accelerations = np.diff(velocities, axis=0)
    assert world.velocity_mean == (1, 2) and world.type_count == 6
    assert world.velocity_std == pytest.approx(velocities.std(axis=(0, 1)))
    assert world.acceleration_mean == pytest.approx(accelerations.mean(axis=(0, 1)))
    assert world.acceleration_std == pytest.approx(accelerations.std(axis=(0, 1)))
    assert world.box.upper == pytest.approx(positions.max(axis=(0, 1)))
    assert 0.02 < world.radius < 0.3


def test_crossing_a_periodic_side_is_no_jump(tmp_path):
    path = (0.3 * np.arange(9)[:, None, None] + np.zeros((3, 2))) % 1
    write(tmp_path / "a.h5", [(path, [0, 1, -1])] * 2)
    box = {"bounds": [[0, 1]] * 2, "periodic_boundary_conditions": [True] * 3}
    world = load(tmp_path, box, radius=0.1).measure()
    assert world.velocity_mean == pytest.approx((0.3, 0.3))
    assert min(world.velocity_std) > 1e-3
    assert world.is_free(np.arange(-1, 4)).tolist() == [False, True, False, False, True]


def test_eval_path_is_never_trained_on(tmp_path):
    paths = [write(tmp_path / f"{n}.npz", [(walk(frames=n), 5)]) for n in (8, 9, 10)]
    data = load(tmp_path, eval_path=str(paths[0]))
    assert [len(x) for x in data.train] == [9, 10] and len(data.held_out[0]) == 8
    assert [len(x) for x in load(tmp_path).held_out] == [10]


@pytest.mark.parametrize("pattern", ["{}.npz", "water_{}_1.npz", "{}/0.npz"])
def test_files_for_validation_and_testing_are_never_trained_on(tmp_path, pattern):
    for frames, split in enumerate(("train", "valid", "test"), 8):
        path = tmp_path / pattern.format(split)
        path.parent.mkdir(exist_ok=True)
        write(path, [(walk(frames=frames), 5)])
    data = load(tmp_path / pattern.format("*"))
    assert [len(x) for x in data.train] == [8] and len(data.held_out[0]) == 9


def test_a_converted_set_keeps_its_walls_and_is_read_once(tmp_path):
    scenes = [(walk(), [5, 5, 3, 3])] * 2
    write(tmp_path / "a.h5", scenes)
    assert load(tmp_path, {"sequence_length": 8}).measure().kinematic_types == (3,)
    write(tmp_path / "a.tfrecord", scenes)
    assert len(load(tmp_path).scenes) == 2


def test_a_stated_spread_of_one_is_an_axis_that_stands_still(tmp_path):
    write(tmp_path / "a.h5", [(walk(), 0)] * 2)
    world = load(tmp_path, {"acc_std": [1e-4, 1]}).measure()
    assert world.acceleration_std == (1e-4, 1e-4)


def test_other_positions_beside_a_scene_are_no_scene(tmp_path):
    arrays = {"position": walk(), "next_position": walk(), "types": [5, 5, 3, 3]}
    np.savez(tmp_path / "a.npz", **arrays)
    [scene] = read_scenes(tmp_path)
    assert scene.types.tolist() == arrays["types"]


@pytest.mark.parametrize("name", ["", "/a.npz"])
def test_a_url_is_read_with_its_metadata_and_again_when_it_changes(tmp_path, name):
    memory, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe(f"{folder}/metadata.json", b'{"default_connectivity_radius": 0.25}')
    for count in (2, 3):
        file = write(tmp_path / "a.npz", [(walk(), 5)] * count)
        memory.pipe(f"{folder}/a.npz", file.read_bytes())
        data = load(folder + name)
        assert len(data.scenes) == count and data.measure().radius == 0.25
    with pytest.raises(UserError, match="Cannot read memory://absent"):
        load(f"memory://absent{name}")


@pytest.mark.parametrize("stretches", [0, 3])
def test_held_out_stretches_share_no_frame_with_training(stretches):
    scene = Scene(np.arange(300.0)[:, None, None] + np.zeros((1, 2)), np.array([5]))
    train, held_out = (
        {x for window in Windows(part, 1) for x in window.positions[:, 0, 0]}
        for part in hold_out([scene], stretches)
    )
    assert (len(train), len(held_out), len(train | held_out)) == (270, 30, 300)


def test_the_published_samples_are_read(shared):
    water = load_data(DataOptions(str(shared("data/particles/water"))))
    assert (len(water.train[0]), water.particles) == (900, 245)
    assert water.measure().radius == 0.015
    atoms = load_data(DataOptions(str(shared("data/particles/lagrangebench_lj"))))
    stated = atoms.measure()
    assert stated.box.periodic == (True,) * 3 and "valid" in atoms.held_out[0].name
    del atoms.metadata["acc_std"]
    assert atoms.measure().acceleration_std == pytest.approx(
        stated.acceleration_std, rel=0.5
    )


@pytest.mark.parametrize("axes", [2, 3])
def test_the_fluid_falls_and_stays_in_its_tank(axes):
    file = simulated_fluid(axes, 2, 120) / "scenes.npz"
    written = file.stat().st_mtime_ns
    data = load_data(DataOptions(dimensions=axes, scenes=2, frames=120))
    assert file.stat().st_mtime_ns == written
    world = data.measure()
    for scene in data.scenes:
        water = scene.positions[:, scene.types != WALL]
        assert np.abs(world.box.clamp(water, 0) - water).max() < world.radius / 4
        falling = np.diff(np.float64(water[:4, :, 1]).mean(axis=1), 2)
        assert falling == pytest.approx([-6e-5] * 2, rel=0.01)
        assert np.ptp(scene.positions[:, scene.types == WALL, 0]) > 0
