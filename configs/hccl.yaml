# HCCL options by process group:  --hccl-config configs/hccl.yaml
# Check a change with:            mindspeed-ext plan --world-size N <the job's flags>
# Group names and keys are listed in docs/hccl.md. Every torch_npu release has the keys used here.

# Under every group, the world group included. A group's own entry wins key by key.
default:
  hccl_buffer_size: 16MB        # a communicator takes twice its buffer size

# Activations: sequence x micro-batch x hidden x 2 bytes, which is 32 MB at 4096 x 1 x 4096.
tp:
  hccl_buffer_size: 32MB

pp:
  hccl_buffer_size: 32MB

# Gradients, and parameters under the distributed optimizer, are larger than any useful buffer.
dp_cp: &gradients
  hccl_buffer_size: 200MB       # HCCL's default

# The tied embedding's gradient, between the first and the last pipeline stage.
embd: *gradients
