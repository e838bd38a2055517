"""Strategies for layouts that Megatron accepts."""

from hypothesis import strategies as st

from mindspeed_ext.process_groups.layout import Layout


def divisors(number):
    return st.sampled_from([d for d in range(1, number + 1) if number % d == 0])


@st.composite
def layouts(draw, expert_order=False):
    tp, cp, dp, pp = (draw(st.sampled_from(sizes)) for sizes in ((1, 2, 3), (1, 2, 4)) * 2)
    inner = "-".join(draw(st.permutations(["tp", "cp", "ep"])))
    any_inner = "-".join(draw(st.permutations(["tp", "cp", "ep", "dp"])))
    order = draw(st.sampled_from([f"{inner}-dp-pp", f"{inner}-pp-dp", f"{any_inner}-pp"]))
    # Unless pp comes last, DP and expert DP must be equal.
    room = tp * cp * (dp if order.endswith("pp") else 1)
    ep = draw(divisors(room))
    expert_tp = draw(divisors(room // ep)) if order.endswith("pp") else room // ep
    edp = tp * cp * dp // (ep * expert_tp)
    instances = draw(divisors(edp).filter(lambda n: dp * cp % n == 0))
    level = draw(divisors(cp))
    own_order = None
    if expert_order:
        before, _, after = order.partition("-pp")
        own_order = "-".join(draw(st.permutations(before.split("-")))) + "-pp" + after
        instances = 1
    return Layout(
        tp * cp * dp * pp,
        tp=tp,
        pp=pp,
        cp=cp,
        ep=ep,
        expert_tp=expert_tp,
        order=order,
        expert_order=own_order,
        cp_levels=draw(st.sampled_from([(), (level, cp // level)])),
        optimizer_instances=instances,
    )
