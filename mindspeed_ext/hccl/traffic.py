"""Which groups a GPT job communicates on, and an upper bound on each one's largest message.

A message is the largest tensor of one call: the whole of a gather, the input of a scatter.
"""

from dataclasses import dataclass
from math import ceil, inf

from mindspeed_ext.hccl import split_traffic
from mindspeed_ext.hccl.job import JobShape
from mindspeed_ext.process_groups.layout import WORLD, Layout
from mindspeed_ext.utils import parameters

_FP32, _INT64 = 4, 8
_CHECKPOINT_BYTES_PER_TENSOR = 1536  # pickled metadata of a weight and its optimizer state
_TENSORS_PER_LAYER, _TENSORS_PER_EXPERT = 12, 4


def communicating_groups(layout: Layout, job: JobShape) -> set[str]:
    """The groups of two or more ranks that Megatron's training loop uses, on some release.

    HCCL gives a group its buffer at the first collective, so the others take no memory.
    """
    moe = job.num_experts > 0 or layout.ep > 1
    shared_embedding = not job.untie_embeddings_and_output_weights or job.mtp_num_layers > 0
    all_to_all = moe and job.dispatches_by("alltoall", "alltoall_seq")
    sometimes = {
        "embd": shared_embedding,
        "intra_dist_opt_instance": job.use_distributed_optimizer,
        "ep": all_to_all,
        "ep_tp": all_to_all,
        **dict.fromkeys(("intra_ep_dp", "tp_ep_mp", "tp_cp"), moe),
        "ep_dp": moe or job.log_params_norm,
        "tp_ep_pp": (moe and not job.use_distributed_optimizer) or job.log_params_norm,
        "tp_dp_cp": moe and job.moe_router_enable_expert_bias,
        "tp_dp": False,
        "inter_dp_cp": False,  # Megatron 0.12's name for inter_ep_dp, which is counted
    }
    return {
        name
        for name, families in layout.families.items()
        if sometimes.get(name, True) and any(family.size > 1 for family in families)
    }


@dataclass(frozen=True)
class Traffic:
    """Message sizes in bytes; infinite where the job does not say enough.

    imbalance: the most tokens that a rank's experts receive, over the mean; unknown if not > 0.
    """

    layout: Layout
    job: JobShape
    imbalance: float

    def largest_messages(self) -> dict[str, float]:
        """By group name. A group that is left out carries only scalars."""
        layout, dense, experts = self.layout, self._dense_gradients, self._expert_gradients
        split = split_traffic.largest_messages(layout, self.job, self._tokens)
        return split | {
            WORLD: self._world,
            "tp": max(self._tensor_parallel, split.get("tp", 0)),
            "pp": self._pipeline,
            "embd": self._embedding * _FP32,
            "dp_cp": dense,
            "intra_dp_cp": dense,
            "inter_dp_cp": dense,
            "ep_dp": experts,
            "intra_ep_dp": experts,
            "inter_ep_dp": max(dense, experts),
            "ep": self._all_to_all,
            "ep_tp": self._all_to_all * layout.etp,
            "tp_ep_mp": self._expert_gather,
            "tp_cp": self._tokens * layout.cp * self.job.num_experts * _FP32,  # router scores
            "tp_dp_cp": self.job.num_layers * self.job.num_experts * _INT64,
        }

    @property
    def _tokens(self) -> int:
        """In a microbatch, on one CP rank."""
        return ceil(self.job.seq_length / self.layout.cp) * self.job.micro_batch_size

    @property
    def _own_tokens(self) -> int:
        """Those that one rank holds between layers, or as many as would fill its tile."""
        cut = self.job.sequence_parallel or self.layout.tensor.xy
        return ceil(self._tokens / self.layout.tp) if cut else self._tokens

    @property
    def _pipeline(self) -> int:
        return self._own_tokens * self.job.hidden_size * self.job.activation_bytes

    @property
    def _world(self) -> float:
        layout, job = self.layout, self.job
        # With two interleaved stages, Megatron sends one direction over the world group.
        activations = self._pipeline if layout.pp == 2 and job.interleaved else 0
        if not (job.save or job.load):
            return activations
        per_layer = _TENSORS_PER_LAYER + _TENSORS_PER_EXPERT * job.num_experts / layout.ep
        metadata = (self._layers + 1) * per_layer * _CHECKPOINT_BYTES_PER_TENSOR
        return max(activations, metadata * layout.world_size)

    @property
    def _tensor_parallel(self) -> float:
        job = self.job
        width = job.hidden_size * (2 if job.mtp_num_layers else 1)
        if job.group_query_attention and job.num_query_groups < self.layout.tp:
            width = max(width, job.qkv_width)  # gathered, then cut again
        # The first TP rank broadcasts each batch, whole, with its mask.
        has_mask = job.create_attention_mask_in_dataloader and not job.reset_attention_mask
        per_token = max(_INT64, job.seq_length * has_mask)
        batch = job.micro_batch_size * job.seq_length * per_token
        replicated = self._replicated_per_layer * (job.num_layers + 1) * _FP32
        return max(self._tokens * width * job.activation_bytes, batch, replicated)

    @property
    def _routed_token(self) -> int:
        """A token on its way to or from an expert. Releases differ in whether it, or only its
        row of probabilities, takes the router's precision.
        """
        job = self.job
        element = {"fp32": 4, "fp64": 8}.get(job.moe_router_dtype, job.activation_bytes)
        return max(job.hidden_size, job.num_experts) * element

    @property
    def _all_to_all(self) -> float:
        layout, job = self.layout, self.job
        if not (job.num_experts and job.dispatches_by("alltoall", "alltoall_seq")):
            return 0 if job.num_experts or layout.ep == 1 else inf
        sent = self._own_tokens * job.moe_router_topk
        local_experts = job.num_experts // layout.ep
        received: float = layout.ep * self._own_tokens * min(job.moe_router_topk, local_experts)
        if self.imbalance > 0:
            received = min(received, sent * self.imbalance)
        if job.moe_expert_capacity_factor > 0:
            capacity = ceil(sent / job.num_experts * job.moe_expert_capacity_factor)
            received = capacity * job.num_experts  # reached when inputs are padded to capacity
        return max(sent, received) * self._routed_token

    @property
    def _expert_gather(self) -> float:
        ranks = self.layout.etp * self.layout.ep
        counts = ranks * self.job.num_experts * _INT64
        if not self.job.dispatches_by("allgather", "flex"):
            return counts
        return max(counts, ranks * self._own_tokens * self._routed_token)

    @property
    def _layers(self) -> float:
        """The most that one pipeline stage can hold."""
        job = self.job
        if not job.num_layers:
            return inf
        uneven = (
            job.decoder_first_pipeline_num_layers
            or job.decoder_last_pipeline_num_layers
            or job.pipeline_model_parallel_layout
        )
        stages = 1 if uneven else self.layout.pp
        return ceil(job.num_layers / stages) + (job.num_layers % stages > 0) + job.mtp_num_layers

    @property
    def _embedding(self) -> float:
        """Parameters in one rank's share of the word embedding."""
        job, tp = self.job, self.layout.tp
        multiple = max(job.make_vocab_size_divisible_by, 1) * tp
        vocabulary = job.padded_vocab_size or ceil(job.vocab_size / multiple) * multiple or inf
        return vocabulary * job.hidden_size / tp

    @property
    def _replicated_per_layer(self) -> int:
        """Norms, output biases and the router: what every TP rank holds whole."""
        job, tensor = self.job, self.layout.tensor
        other_biases = job.qkv_width + job.fc1_width if tensor.xy or tensor.nd else 0
        return job.hidden_size * (10 + job.num_experts) + other_biases

    def _mlp(self, width: int) -> float:
        """A bias counts as one more row of its matrix."""
        return parameters.mlp(self.job.hidden_size + 1, width, self.job.swiglu)

    @property
    def _dense_gradients(self) -> float:
        """All of a stage's: Megatron reduces them in one call unless it overlaps the reduction."""
        job = self.job
        attention = parameters.attention(job.hidden_size + 1, job.query_width, job.key_width)
        mlp = self._mlp(max(job.ffn_width, job.moe_shared_expert_intermediate_size))
        layer = (attention + mlp) / self.layout.tp + self._replicated_per_layer
        both_ends = self.layout.pp == 1 or job.mtp_num_layers > 0
        tables = 2 if both_ends and job.untie_embeddings_and_output_weights else 1
        positions = max(job.max_position_embeddings, job.seq_length) * job.hidden_size
        projections = job.mtp_num_layers * 2 * job.hidden_size**2
        total = self._layers * layer + tables * self._embedding + positions + projections
        # Megatron keeps experts with the dense parameters while EP is 1.
        return total * _FP32 + (self._expert_gradients if self.layout.ep == 1 else 0)

    @property
    def _expert_gradients(self) -> float:
        layout, job = self.layout, self.job
        if not job.num_experts:
            return 0 if layout.ep == 1 else inf
        expert = self._mlp(job.moe_ffn_hidden_size or job.ffn_width) / layout.etp
        return self._layers * job.num_experts / layout.ep * (expert + job.hidden_size) * _FP32
