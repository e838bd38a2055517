"""A GPT and its losses as plain formulas in float64. It shares no code with Megatron or with us."""

import math
from functools import partial

import torch
import torch.nn.functional as F


class Formulas:
    """`options` are config fields and model arguments by name, and `weights` a state dict."""

    def __init__(self, options, weights):
        self.options, self.weights = options, weights
        self.per_token = options.get("calculate_per_token_loss")
        #: By router, the tokens that each expert has got in this step, and that its loss counts.
        self.load, self.balanced = {}, {}

    def objective(self, microbatches):
        """What a step minimises. A microbatch is the arguments of `microbatch`."""
        total = sum(self.microbatch(*rows) for rows in microbatches)
        tokens = sum(rows[2].sum() for rows in microbatches)
        return total / (tokens if self.per_token else len(microbatches))

    def microbatch(self, tokens, labels, counted, real, starts):
        """The masks mark tokens that count, that are no padding, and that begin a document."""
        self.real, self.documents, self.router_losses = real, starts.cumsum(1), 0
        together = self.documents[:, :, None] == self.documents[:, None]
        places, counted = together.tril().sum(2) - 1, counted.double()
        x = self.embed(tokens, places)
        for n in range(self.options["num_layers"]):
            x = self.layer(f"decoder.layers.{n}", n, x)
        x = self.norm("decoder.final_layernorm", x)
        loss = self.reduce(self.cross_entropy(x, labels), counted)
        depths, ahead = self.options.get("mtp_num_layers", 0), counted
        for n in range(depths):
            name = f"mtp.layers.{n}"
            tokens, labels, ahead, places = map(self.shift, (tokens, labels, ahead, places))
            self.real = self.shift(self.real) if self.options["padded"] else self.real
            embedded = self.embed(tokens, places)
            both = self.norm(f"{name}.enorm", embedded), self.norm(f"{name}.hnorm", x)
            x = self.linear(f"{name}.eh_proj", torch.cat(both, -1))
            layer = next(key for key in self.weights if key.startswith(name) and "_layer." in key)
            x = self.layer(layer.partition("_layer.")[0] + "_layer", n, x)
            x = self.norm(f"{name}.final_layernorm", x)
            losses = self.cross_entropy(x, labels)
            if self.per_token:  # a sample's mean weighs as much as its main loss does
                losses = losses * (counted.sum(1) / ahead.sum(1).clamp(min=1))[:, None]
            factor = self.options["mtp_loss_scaling_factor"] / depths
            loss = loss + factor * self.reduce(losses, ahead)
        return loss + self.router_losses

    def shift(self, rows):
        """Each token's successor in its row, or if they are packed, in its document."""
        last = self.documents.diff(append=torch.zeros_like(rows[:, :1]).long())
        last = last != 0 if self.options["packed"] else last < 0
        return rows.roll(-1, 1).masked_fill(last, 0)

    def reduce(self, values, mask):
        total = (values * mask).sum()
        return total if self.per_token else total / mask.sum().clamp(min=1)

    def embed(self, tokens, places):
        x = self.weights["embedding.word_embeddings.weight"][tokens]
        if self.options["position_embedding_type"] == "learned_absolute":
            return x + self.weights["embedding.position_embeddings.weight"][places]
        return x

    def cross_entropy(self, x, labels):
        tied = self.options.get("share_embeddings_and_output_weights")
        logits = self.linear("embedding.word_embeddings" if tied else "output_layer", x)
        return logits.logsumexp(-1) - logits.gather(-1, labels[..., None])[..., 0]

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        gain = self.weights[f"{name}.weight"]
        if self.options.get("layernorm_zero_centered_gamma"):
            gain = gain + 1
        if self.options["normalization"] == "RMSNorm":
            return _unit(x, self.options.get("layernorm_epsilon", 1e-5)) * gain
        x = _unit(x - x.mean(-1, keepdim=True), self.options.get("layernorm_epsilon", 1e-5))
        return x * gain + self.weights[f"{name}.bias"]

    def layer(self, name, index, x):
        after_norm = self.options.get("apply_residual_connection_post_layernorm")
        y = self.norm(f"{name}.input_layernorm", x)
        x = (y if after_norm else x) + self.attention(f"{name}.self_attention", index, y)
        y = self.norm(f"{name}.pre_mlp_layernorm", x)
        mlp = self.experts if f"{name}.mlp.router.weight" in self.weights else self.mlp
        return (y if after_norm else x) + mlp(f"{name}.mlp", y)

    def attention(self, name, index, x):
        get, size = self.options.get, self.options["kv_channels"]
        mixed = self.linear(f"{name}.linear_qkv", x).unflatten(
            -1, (get("num_query_groups"), -1, size)
        )
        query, key, value = mixed[..., :-2, :], mixed[..., -2:-1, :], mixed[..., -1:, :]
        if get("attention_output_gate"):
            query, gate = query.chunk(2, -2)
        if get("qk_layernorm"):
            query, key = (
                self.norm(f"{name}.q_layernorm", query),
                self.norm(f"{name}.k_layernorm", key),
            )
        skipped = get("no_rope_freq") and (index + 1) % get("no_rope_freq") == 0
        if get("position_embedding_type") == "rope" and not skipped:
            query, key = self.rotate(query), self.rotate(key)
        scores = torch.einsum("bqghd,bkgd->bghqk", query, key[..., 0, :])
        scores = scores * get("softmax_scale", size**-0.5)
        if cap := get("attn_logit_softcapping"):
            scores = cap * (scores / cap).tanh()
        back = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        hidden = back < 0
        if get("window_size") and (index + 1) % get("window_attn_skip_freq", 99):
            hidden |= back > get("window_size")[0]
        hidden = hidden | (self.documents[:, :, None] != self.documents[:, None])[:, None, None]
        powers = scores.masked_fill(hidden, -math.inf).exp()
        sink = 1 if get("softmax_type") == "off-by-one" else 0
        if get("softmax_type") == "learnable":
            offset = self.weights[f"{name}.core_attention.softmax_offset"]
            sink = offset.exp().view(*scores.shape[1:3], 1, 1)
        shares = powers / (powers.sum(-1, keepdim=True) + sink)
        out = torch.einsum("bghqk,bkgd->bqghd", shares, value[..., 0, :])
        if get("attention_output_gate"):
            out = out * gate.sigmoid()
        return self.linear(f"{name}.linear_proj", out.flatten(2))

    def rotate(self, x):
        get = self.options.get
        size = int(x.shape[-1] * get("rotary_percent", 1))
        speeds = get("rotary_base", 10000) ** -(torch.arange(0, size, 2).double() / size)
        if get("rope_scaling"):  # Llama 3's
            kept = ((8192 * speeds / (2 * math.pi) - 1) / 3).clamp(0, 1)
            speeds = speeds * (kept + (1 - kept) / get("rope_scaling_factor"))
        places = torch.arange(x.shape[1]) / get("seq_len_interpolation_factor", 1)
        turns = torch.exp(1j * places[:, None, None, None] * speeds)
        if get("rotary_interleaved"):
            turned = torch.complex(x[..., :size:2], x[..., 1:size:2]) * turns
        else:
            turned = torch.complex(*x[..., :size].chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag, x[..., size:]], -1)

    def mlp(self, name, x):
        x, activation = self.linear(f"{name}.linear_fc1", x), self.options["activation_func"]
        if activation is F.gelu and self.options.get("bias_activation_fusion"):
            activation = partial(F.gelu, approximate="tanh")
        if not self.options["gated_linear_unit"]:
            return self.linear(f"{name}.linear_fc2", activation(x))
        gate, up = x.chunk(2, -1)
        if limit := self.options.get("activation_func_clamp_value"):
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        x = activation(gate) * (up + self.options.get("glu_linear_offset", 0))
        return self.linear(f"{name}.linear_fc2", x)

    def experts(self, name, x):
        out = 0
        for n, share in enumerate(self.route(f"{name}.router", x).split(1, -1)):
            expert = f"{name}.experts.local_experts.{n}"
            if self.options.get("moe_apply_probs_on_input"):
                out = out + self.mlp(expert, x * share) * (share > 0)
            else:
                out = out + self.mlp(expert, x) * share
        if not self.options.get("moe_shared_expert_intermediate_size"):
            return out
        shared = self.mlp(f"{name}.shared_experts", x)
        if self.options.get("moe_shared_expert_gate"):
            shared = shared * (x @ self.weights[f"{name}.shared_experts.gate_weight"].T).sigmoid()
        return out + shared

    def route(self, name, x):
        get, logits = self.options.get, self.linear(name, x)
        sigmoid = get("moe_router_score_function") == "sigmoid"
        scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
        best = (scores + self.weights.get(f"{name}.expert_bias", 0)).topk(get("moe_router_topk"))
        chosen = F.one_hot(best.indices, logits.shape[-1]).sum(-2)
        self.load[name] = self.load.get(name, 0) + chosen[self.real].sum(0).double()
        unbiased = F.one_hot(scores.topk(get("moe_router_topk")).indices, scores.shape[-1]).sum(-2)
        counted = (chosen if get("balances_with_bias") else unbiased) * self.real[..., None]
        normalised = scores / scores.sum(-1, keepdim=True)
        self.add_router_losses(name, logits, normalised, counted.sum(1).double())
        shares = scores * chosen
        if get("moe_router_topk") > 1 if sigmoid else not get("moe_router_pre_softmax"):
            shares = shares / shares.sum(-1, keepdim=True)
        return shares * get("moe_router_topk_scaling_factor", 1)

    def add_router_losses(self, name, logits, scores, counts):
        """Each is a mean over real tokens; `counts` are by sample and expert."""
        get = self.options.get
        self.balanced[name] = self.balanced.get(name, 0) + counts.sum(0)
        load = {
            "aux_loss": counts.sum(0),
            "seq_aux_loss": counts[:, None],
            "global_aux_loss": self.balanced[name],
        }[get("moe_router_load_balancing_type", "aux_loss")]
        fractions = load / load.sum(-1, keepdim=True).clamp(min=1)
        balance = logits.shape[-1] * (scores * fractions).sum(-1)
        losses = get("moe_aux_loss_coeff") * balance
        losses = losses + get("moe_z_loss_coeff", 0) * logits.logsumexp(-1).square()
        self.router_losses = self.router_losses + self.reduce(losses, self.real)


def _unit(x, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()
