"""What GraphCast, GenCast and FGN share: grid → mesh → grid, on the last few frames."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from neuralwx.data.task import Task
from neuralwx.errors import UserError
from neuralwx.geometry import graphs
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.icosahedron import TriangleMesh, mesh_hierarchy
from neuralwx.layers.grid_mesh import Decoder, Embedding, Encoder
from neuralwx.layers.hop_attention import HopAttention
from neuralwx.layers.layer_norm import Condition
from neuralwx.layers.message_passing import Constant, Edges
from neuralwx.layers.processors import MeshTransformer, Wrap
from neuralwx.models.normalization import History, ResidualNormalization
from neuralwx.models.simulator import Simulator
from neuralwx.parallel.blocks import Blocks
from neuralwx.parallel.partitions import Partition, PerShard, copy_to_shards, on_shards

Fields = Float[Array, "_ latitude longitude"]
# (condition, a second group of inputs if the model has one) → outputs
Network = Callable[..., Fields]


@dataclasses.dataclass(frozen=True)
class GraphOptions:
    """The defaults are those of the papers' 0.25° models.

    Attributes:
      mesh_refinements: times that the icosahedron is refined.
      layers: of the processor.
      hidden_layers: in each MLP.
      radius_fraction: the reach of grid-to-mesh edges, over the longest finest edge.
      message_divisor: of the sum of the messages that a mesh node has from the grid.
      decoder_edge_scale: divides mesh-to-grid edge features; 0 takes the longest edge.
      hops, heads: of a transformer. A node attends to those up to `hops` edges away.
      feed_forward_width: of a transformer; 0 is four times `width`.

    The rest depart from the papers, and help a small model to learn sooner:
      input_differences: give older frames as differences from the newest.
      neighbours: give each grid point its differences from points up to this far away.
      start_from_persistence: begin with an output layer of zeros.
      random_longitude: turn the planet under the mesh at random, so that a short
        record cannot be learned by heart. A deterministic model does so only in training.
    """

    mesh_refinements: int = 6
    width: int = 512
    layers: int = 16
    hidden_layers: int = 1
    radius_fraction: float = 0.6
    message_divisor: float = 1.0
    decoder_edge_scale: float = 0.0
    hops: int = 32
    heads: int = 4
    feed_forward_width: int = 0
    input_differences: bool = False
    neighbours: int = 0
    start_from_persistence: bool = False
    random_longitude: bool = False

    def __post_init__(self) -> None:
        self.check_positive("width", "layers", "hidden_layers", "hops", "heads")
        self.check_positive("radius_fraction", "message_divisor")
        self.check_not_negative("decoder_edge_scale", "feed_forward_width")
        for name in ("mesh_refinements", "neighbours"):
            if not 0 <= getattr(self, name) <= 8:
                raise UserError(f"model.{name} must be from 0 to 8.")
        if self.has_transformer and self.width % self.heads:
            raise UserError(
                f"model.heads is {self.heads}, which does not divide model.width, {self.width}."
            )

    @property
    def has_transformer(self) -> bool:
        return True

    def check_positive(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name) > 0:
                raise UserError(f"model.{name} must be positive.")

    def check_not_negative(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name) >= 0:
                raise UserError(f"model.{name} must be at least 0.")


class GraphModel(Simulator):
    """A subclass says how to `predict` with the `network`.

    Args:
      condition_width: of the vector that steers every LayerNorm; 0 is none.
      second_width: of a second group of inputs, which changes from call to call.
      global_rows: those of the inputs, each the same everywhere, that the mesh reads too.
      edge_width: of the edge embedders, if it is not the model's width.
      encoder_reads_receivers: whether a message from the grid depends on its mesh node.
    """

    parts = ("encoder", "processor", "decoder")

    def __init__(
        self,
        options: GraphOptions,
        task: Task,
        *,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        condition_width: int = 0,
        second_width: int = 0,
        global_rows: Sequence[int] = (),
        edge_width: int = 0,
        encoder_reads_receivers: bool = True,
    ):
        meshes = mesh_hierarchy(options.mesh_refinements)
        grid, mesh = graphs.Nodes.of_grid(task.grid), graphs.Nodes.of_mesh(meshes[-1])
        radius = options.radius_fraction * meshes[-1].longest_edge
        to_mesh = graphs.radius_edges(grid, mesh, radius)
        to_grid = graphs.nearest_face_edges(meshes[-1], grid)
        if not len(to_mesh):
            raise UserError(
                "No grid point is within model.radius_fraction of a mesh node."
            )

        self.dtype = jnp.dtype(dtype)
        self.normalization = ResidualNormalization(
            task, differences=options.input_differences, neighbours=options.neighbours
        )
        self.blocks, self.refinements = (
            Blocks(task.grid.shape),
            options.mesh_refinements,
        )
        self.positions: nnx.Variable = Constant(jnp.asarray(grid.features))
        self.global_rows = tuple(global_rows)
        widths = options.width, edge_width or options.width
        mlp = {
            "hidden_layers": options.hidden_layers,
            "condition_width": condition_width,
            "rngs": rngs,
        }
        self.encoder = Encoder(
            Edges(to_mesh, scaled_features(to_mesh, grid, mesh), len(mesh.latitude)),
            jnp.asarray(mesh.features),
            [self.normalization.input_count + 3, *filter(None, [second_width])],
            len(global_rows),
            *widths,
            mlp,
            reads_receivers=encoder_reads_receivers,
            divisor=options.message_divisor,
        )
        self.processor = self.create_processor(options, meshes, condition_width, rngs)
        features = scaled_features(to_grid, mesh, grid, options.decoder_edge_scale)
        self.decoder = Decoder(
            Edges(to_grid, features, len(grid.latitude)),
            *widths,
            len(task.channels),
            mlp,
        )
        if options.start_from_persistence:
            self.decoder.output_mlp.kernels[-1][...] *= 0
        self.cache: nnx.Cache | None = nnx.data(None)
        self.deterministic = True  # NNX's `train` clears it.
        self.rematerialize: tuple[str, ...] = ()
        self.random_longitude = options.random_longitude

    @classmethod
    def check_mesh(cls, options: Any, grid: Grid, shards: Mapping[str, int]) -> None:
        if shards["z"] > 1:
            raise UserError(
                f"{cls.__name__} has no vertical axis, as levels are features of a node. "
                "Set mesh.z to 1, and use mesh.x and mesh.y."
            )
        nodes = 10 * 4**options.mesh_refinements + 2
        x, y = shards["x"], shards["y"]
        if y > grid.shape[0] or x > grid.shape[1] or x * y > nodes:
            raise UserError(
                f"mesh.x × mesh.y is {x} × {y}, more shards than the {grid} grid or the "
                f"{nodes} mesh nodes can fill. Use fewer."
            )

    def split(self, x: int, y: int) -> None:
        """A shard gets a block of the grid, and an equal share of the mesh near it."""
        self.blocks = Blocks(self.blocks.shape, x, y)
        triangles = mesh_hierarchy(self.refinements)[-1]
        grid = self.blocks.partition
        mesh = Partition.of(graphs.Nodes.of_mesh(triangles).in_blocks(x, y), spare=1)
        self.positions = PerShard(grid.arrange(self.positions[...]))
        self.encoder.split(grid, mesh)
        self.processor.split(triangles, mesh)
        self.decoder.split(grid, mesh)

    def create_processor(
        self,
        options: Any,
        meshes: list[TriangleMesh],
        condition_width: int,
        rngs: nnx.Rngs,
    ) -> Any:
        return MeshTransformer(
            HopAttention(meshes[-1], options.hops),
            options.width,
            options.layers,
            heads=options.heads,
            feed_forward_width=options.feed_forward_width or 4 * options.width,
            condition_width=condition_width,
            rngs=rngs,
        )

    def fill_cache(self) -> None:
        """A part that is rematerialised keeps nothing, not even its embedding."""
        kept = [name for name in self.parts if name not in self.rematerialize]
        cache = {name: getattr(self, name).embed(self.dtype) for name in kept}
        if self.blocks.count > 1 and not self.deterministic:
            # So shards add up their gradients once in an update, not once in each call.
            weights = nnx.to_pure_dict(nnx.state(self, nnx.Param))
            cache["weights"] = copy_to_shards(weights)
        self.cache = nnx.Cache(cache)

    def encode(self, frames: Array, forcings: Array, key: PRNGKeyArray) -> History:
        return self.normalization.encode(frames, forcings)

    def advance(self, state: History, forcings: Array, key: PRNGKeyArray) -> History:
        turn_key, key = jax.random.split(key)
        outputs = self.predict(self.network(state, forcings, turn_key), key)
        return state.append(self.normalization.prediction(state, outputs), forcings)

    def decode(self, state: History) -> Array:
        return state.frames[-1]

    def predict(self, network: Network, key: PRNGKeyArray) -> Fields:
        """The next frame, as normalised outputs."""
        raise NotImplementedError

    def network(self, state: History, forcings: Array, key: PRNGKeyArray) -> Network:
        """The network for this state. What its calls have in common is done here, once."""
        turns = self.random_longitude and (self.stochastic or not self.deterministic)
        turn = jax.random.randint(key, (), 0, forcings.shape[-1]) if turns else None

        def nodes(fields: Fields, turn: Any) -> Float[Array, "grid _"]:
            return self.blocks.to_nodes(fields.astype(self.dtype), turn)

        inputs = self.normalization.inputs(state, forcings)
        positions = self.positions[...].astype(self.dtype)
        project = self.encoder.grid_embedder.project
        fixed = project(0, jnp.concatenate([nodes(inputs, turn), positions], 1))
        rows = np.array(self.global_rows, int)
        everywhere = inputs[rows, 0, 0].astype(self.dtype) if len(rows) else None

        def call(condition: Condition = None, second: Fields | None = None) -> Fields:
            projected = (
                fixed if second is None else fixed + project(1, nodes(second, turn))
            )
            shared = everywhere, condition
            outputs = (
                on_shards(GraphModel._through_mesh, self, projected, shared)
                if self.blocks.count > 1
                else self._through_mesh(projected, shared)
            )
            return self.blocks.to_maps(outputs, turn)

        return call

    def _through_mesh(
        self, projected: Array, shared: tuple[Array | None, Condition]
    ) -> Float[Array, "grid channel"]:
        everywhere, condition = shared
        if copies := self._cached.get("weights"):
            nnx.update(self, jax.tree.map(lambda x: x[0], copies))
        encode = self._wrap("encoder")(
            lambda *x: self.encoder(self._embedding("encoder"), *x)
        )
        grid, mesh = encode(projected, everywhere, condition)
        mesh = self.processor(
            self._embedding("processor"), mesh, condition, self._wrap("processor")
        )
        embedding = (
            None if "decoder" in self.rematerialize else self._embedding("decoder")
        )
        return self.decoder(embedding, grid, mesh, condition)

    def _wrap(self, part: str) -> Wrap:
        return (
            jax.checkpoint if part in self.rematerialize else lambda function: function
        )

    @property
    def _cached(self) -> dict[str, Any]:
        return {} if self.cache is None else self.cache.get_value()

    def _embedding(self, part: str) -> Embedding:
        cached = self._cached
        return cached[part] if part in cached else getattr(self, part).embed(self.dtype)


def scaled_features(
    pairs: np.ndarray,
    senders: graphs.Nodes,
    receivers: graphs.Nodes,
    length: float = 0.0,
) -> Float[np.ndarray, "edge 4"]:
    """Over `length`, or else over the longest edge."""
    features = graphs.edge_features(pairs, senders, receivers)
    return features / (length or features[:, 0].max())
