# A MoE job with the alltoall dispatcher:
#   --hccl-group-buffer-adaptive --hccl-config configs/hccl-moe.yaml
# Adaptive sizes cover every group. A size that is written here for a group replaces its own.

ep:                             # MindSpeed's name, exp, works too
  group_name: moe_all_to_all    # the label in profiles; at most 32 bytes
  hccl_buffer_size: 128MB       # tokens x top-k x hidden x 2 bytes x the expected imbalance

tp:
  # 0 default, 1 host, 2 AI CPU, 3 vector core. Do not give 3 to groups that run concurrently.
  hccl_op_expansion_mode: 2

# RoCE priority of the gradient traffic. Both values must match the switches' configuration.
dp_cp: &gradient_traffic
  qos_traffic_class: 132        # 4 x DSCP
  qos_service_level: 4

ep_dp: *gradient_traffic        # MindSpeed's dp_modulo_exp
