#!/bin/sh
# Caption handwritten digits with a ViT on two ranks and a GPT on one. Further flags are passed on.
set -eu
here=$(dirname "$0")
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}" GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}"
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 "$here/pretrain_captioner.py" \
    --dist-train --dist-train-config "$here/../configs/dist-train.yaml" \
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --normalization RMSNorm \
    --hidden-dropout 0 --attention-dropout 0 --position-embedding-type rope \
    --untie-embeddings-and-output-weights --tokenizer-type NullTokenizer --vocab-size 127 \
    --seq-length 12 --max-position-embeddings 12 --micro-batch-size 16 --global-batch-size 32 \
    --train-iters 200 --lr 3e-3 --lr-warmup-iters 10 --lr-decay-style cosine \
    --log-interval 20 --eval-interval 200 --eval-iters 6 --num-workers 0 "$@"
