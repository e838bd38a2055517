"""The demo's model and batch."""

#: Names that Megatron's arguments and its `TransformerConfig` share.
MODEL = {
    "num_layers": 2,
    "hidden_size": 128,
    "ffn_hidden_size": 192,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 32,
    "normalization": "RMSNorm",
    "moe_router_topk": 2,
    "moe_aux_loss_coeff": 0.01,
    "moe_token_dispatcher_type": "alltoall",
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}
EXPERTS = 4
SEQ_LENGTH = 128
MICRO_BATCH_SIZE = 8
LEARNING_RATE = 3e-3
