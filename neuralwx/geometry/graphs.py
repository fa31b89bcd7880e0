"""The graphs that join a grid to an icosahedral mesh, and their features."""

import dataclasses
import functools

import numpy as np
import scipy  # Its parts are imported on first use, and a cached graph needs none.
from jaxtyping import Float, Int

from neuralwx.geometry.grids import Grid
from neuralwx.geometry.icosahedron import TriangleMesh
from neuralwx.geometry.kept import kept


@dataclasses.dataclass(frozen=True, eq=False)
class Nodes:
    """Points on the unit sphere, in radians."""

    latitude: Float[np.ndarray, " node"]
    longitude: Float[np.ndarray, " node"]

    @classmethod
    def of_grid(cls, grid: Grid) -> "Nodes":
        """Row by row from the south. Each copy of a pole is a node of its own."""
        axes = (
            axis.astype(np.float32).astype(np.float64) for axis in grid.coords.values()
        )
        latitude, longitude = np.deg2rad(np.meshgrid(*axes, indexing="ij"))
        return cls(latitude.ravel(), longitude.ravel())

    @classmethod
    def of_mesh(cls, mesh: TriangleMesh) -> "Nodes":
        x, y, z = mesh.vertices.astype(np.float64).T
        return cls(np.arcsin(z), np.arctan2(y, x))

    @functools.cached_property
    def features(self) -> Float[np.ndarray, "node 3"]:
        """(sin latitude, cos longitude, sin longitude)."""
        columns = np.sin(self.latitude), np.cos(self.longitude), np.sin(self.longitude)
        return np.stack(columns, axis=-1)

    @functools.cached_property
    def positions(self) -> Float[np.ndarray, "node 3"]:
        z, cos_longitude, sin_longitude = self.features.T
        radius = np.cos(self.latitude)
        return np.stack([radius * cos_longitude, radius * sin_longitude, z], axis=-1)

    def in_blocks(self, x: int, y: int) -> list[np.ndarray]:
        """Groups of equal size: `y` bands from the south, each cut `x` times from 0° east.

        Numbered as a grid's blocks are, so that each lies close to one of them.
        """
        bands = np.array_split(np.argsort(self.latitude, kind="stable"), y)
        east = self.longitude % (2 * np.pi)
        cuts = [np.array_split(b[np.argsort(east[b], kind="stable")], x) for b in bands]
        return [np.sort(band[column]) for column in range(x) for band in cuts]


@kept
def radius_edges(
    senders: Nodes, receivers: Nodes, radius: float
) -> Int[np.ndarray, "edge 2"]:
    """The (sender, receiver) pairs whose chord is at most `radius`."""
    trees = [
        scipy.spatial.KDTree(nodes.positions, balanced_tree=False)
        for nodes in (senders, receivers)
    ]
    pairs = trees[0].sparse_distance_matrix(trees[1], radius, output_type="ndarray")
    return np.stack([pairs["i"], pairs["j"]], axis=-1)


@kept
def nearest_face_edges(
    mesh: TriangleMesh, receivers: Nodes
) -> Int[np.ndarray, "edge 2"]:
    """Three edges to each receiver, from the corners of the nearest flat face.

    The mesh is convex and the points lie outside it, so the nearest face is the one
    above whose plane a point stands highest.
    """
    a, b, c = mesh.vertices.astype(np.float64)[mesh.faces.T]
    normals = np.cross(b - a, c - a)
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    offsets = np.sum(normals * a, axis=-1)
    # The greatest n·p − offset is the least |p − n|² + 2·offset: a nearest neighbour
    # once the offset is a fourth coordinate.
    lifted = np.column_stack([normals, np.sqrt(2 * (offsets - offsets.min()))])
    points = np.pad(receivers.positions, [(0, 0), (0, 1)])
    _, nearest = scipy.spatial.KDTree(lifted).query(points, workers=-1)
    return np.column_stack(
        [mesh.faces[nearest].ravel(), np.arange(len(points)).repeat(3)]
    )


@kept
def edge_features(
    edges: Int[np.ndarray, "edge 2"], senders: Nodes, receivers: Nodes
) -> Float[np.ndarray, "edge 4"]:
    """The chord from receiver to sender: its length, and its up, east and north parts."""
    sender, receiver = edges.T.copy()
    x, y, z = (
        start[sender] - end[receiver]
        for start, end in zip(senders.positions.T, receivers.positions.T, strict=True)
    )
    sin_latitude, cos_longitude, sin_longitude = (
        column[receiver] for column in receivers.features.T
    )
    cos_latitude = np.cos(receivers.latitude)[receiver]
    outward = x * cos_longitude + y * sin_longitude
    east = y * cos_longitude - x * sin_longitude
    up = outward * cos_latitude + z * sin_latitude
    north = z * cos_latitude - outward * sin_latitude
    return np.stack([np.sqrt(x * x + y * y + z * z), up, east, north], axis=-1)
