"""Time a boundary's round trip beside Megatron's BridgeCommunicator and a raw send, on gloo."""

import time
from collections.abc import Callable

from mindspeed_ext.dist_train import boundary
from mindspeed_ext.local_ranks import run_ranks

#: (DP, TP) of the sender and of the receiver.
LAYOUTS = [((1, 1), (1, 1)), ((2, 1), (1, 1)), ((1, 1), (2, 1)), ((2, 1), (1, 2))]
#: [samples, tokens, hidden] of a whole microbatch in fp32, and round trips a timing.
SIZES = {"4 KB": ((2, 8, 64), 40), "16 MB": ((2, 1024, 2048), 2)}
REPEATS = 7


def _finish(phases):
    try:
        while True:
            next(phases)
    except StopIteration as stop:
        return stop.value


class Sender(boundary.Sender):
    """For use outside a pipeline, which would take both ends through their phases."""

    def send(self, output, samples, gradients, sharded=False):
        sent = _finish(self.sending(output, samples, gradients, sharded))
        self.wire.end_batch()
        return sent


class Receiver(boundary.Receiver):
    def expect(self, samples):
        return _finish(self.expecting(samples))

    def return_gradients(self, received):
        self.post_gradients(received)
        self.wire.end_batch()


def contestants(layout: tuple, shape: tuple[int, ...]) -> dict[str, Callable[[], None]]:
    import torch
    import torch.distributed as dist
    from megatron.core.hyper_comm_grid import HyperCommGrid
    from megatron.core.pipeline_parallel.bridge_communicator import BridgeCommunicator

    from mindspeed_ext.dist_train import Output
    from mindspeed_ext.dist_train.placement import Side
    from mindspeed_ext.dist_train.routes import Routes
    from mindspeed_ext.dist_train.wire import Wire

    rank, sides, grids, first = dist.get_rank(), [], [], 0
    for dp, tp in layout:
        sides.append(Side(dp, 1, tp, tuple(range(first, first + dp * tp))))
        grids.append(HyperCommGrid([tp, 1, 1, dp], ["tp", "cp", "pp", "dp"], first, "gloo"))
        for axis in grids[-1].dim_names:
            grids[-1].create_pg([axis])
        first += dp * tp
    routes, sends = Routes(*sides), rank in sides[0].ranks
    samples = shape[0] // sides[not sends].dp
    data = torch.randn(samples, *shape[1:])
    output = Output(data.clone().requires_grad_(), batch_dim=0)
    end = (Sender if sends else Receiver)(routes, rank, Wire())
    bridge = BridgeCommunicator(*grids, comm_dtype=torch.float32)

    def ours() -> None:
        if sends:
            sent = end.send(output, samples, gradients=True)
            end.expect_gradients(sent)
            end.gradients(sent, 1)
        else:
            received = end.expect(samples)
            end.value(received).grad = data
            end.return_gradients(received)
        end.wire.end_batch(keep=0)

    def megatron() -> None:
        if sends:
            bridge.send_forward(data)
            bridge.recv_backward()
        else:
            bridge.recv_forward()
            bridge.send_backward(data)

    # The same bytes between the same ranks, with shapes known beforehand and no joining.
    piece, peers = data[: shape[0] // max(side.dp for side in sides)], end.peers
    answering = [peer for peer in peers if sides[1].place(peer if sends else rank)[2] == 0]

    def raw() -> None:
        for to, giving in ((peers, sends), (answering, not sends)):
            works = [
                dist.isend(piece, peer) if giving else dist.irecv(torch.empty_like(piece), peer)
                for peer in to
            ]
            for work in works:
                work.wait()

    return {"ours": ours, "bridge": megatron, "raw": raw}


def measure(layout: tuple) -> dict[str, dict[str, float]]:
    """By size and contestant, the best seconds a round trip."""
    import torch.distributed as dist

    results = {}
    for size, (shape, trips) in SIZES.items():
        runs = contestants(layout, shape)
        best = results[size] = dict.fromkeys(runs, float("inf"))
        for _ in range(REPEATS):
            for name, run in runs.items():
                run()
                dist.barrier()
                start = time.perf_counter()
                for _ in range(trips):
                    run()
                dist.barrier()
                best[name] = min(best[name], (time.perf_counter() - start) / trips)
    return results


def main() -> None:
    print("| Layout | Size | Ours, ms | Bridge, ms | Raw, ms | Speed vs Bridge | Speed vs raw |")
    print("|---|---|---|---|---|---|---|")
    for layout in LAYOUTS:
        label = " to ".join(f"DP {dp}" if tp == 1 else f"TP {tp}" for dp, tp in layout)
        for size, best in run_ranks(measure, sum(dp * tp for dp, tp in layout), layout)[0].items():
            ours, bridge, raw = best.values()
            times = " | ".join(f"{seconds * 1e3:.2f}" for seconds in best.values())
            print(f"| {label} | {size} | {times} | {bridge / ours:.1f}x | {raw / ours:.0%} |")


if __name__ == "__main__":
    main()
