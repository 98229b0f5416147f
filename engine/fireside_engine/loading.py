"""From a wish for a device to a back end. Back ends are imported here, so that only the one in use is paid for."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath

from fireside_engine import verdicts
from fireside_engine.backends.placement import portions
from fireside_engine.backends.stages import cut, share
from fireside_engine.errors import DeviceError, ModelError
from fireside_engine.files.shards import ModelFiles
from fireside_engine.inspector import ModelInfo
from fireside_engine.ops import Backend, Graph
from fireside_engine.planner import DeviceChoice, MemoryPlan, choose_device, judge, plan_on, verdict_key
from fireside_engine.requests import Progress
from fireside_engine.runtime.pages import PoolSize


def settle(
    path: str | PathLike[str],
    info: ModelInfo,
    device: str,
    context_size: int | None,
    batch_size: int,
    video_bytes: int | None,
    report: Progress,
) -> MemoryPlan:
    """The plan to load by. A card is tried out first, if it has not been for such a model."""
    choice = choose_device(device, info)
    plan = plan_on(choice, info, context_size, batch_size, video_bytes)
    if not plan.device.is_card:
        if choice.device.is_card and device != "auto":
            raise DeviceError(f"{plan.reason} Choose a smaller context or model, or the device auto.")
        return plan
    card = choice.device
    if not choice.kernels:
        question = {"path": fspath(path), "card": vars(card)}
        choice = judge(card, verdicts.reach(verdict_key(card, info), card.kernels, question, report), device == "auto")
        if not choice.device.is_card and device != "auto":
            raise DeviceError(f"{choice.reason} Use the device auto or cpu.")
    if choice.device.is_card:
        report("Starting the graphics card", 0.0)
        try:
            choice = replace(choice, device=replace(card, free=_free_memory(choice)))
        except Exception as error:  # the card is lost, or torch's libraries clash with this process's, as Qt's may
            problem = f"The {card.name} could not be started: {str(error).strip().partition(chr(10))[0]}"
            if device != "auto":
                raise DeviceError(problem) from error
            choice = replace(choose_device("cpu"), reason=problem)
    return plan_on(choice, info, context_size, batch_size, video_bytes)


def _free_memory(choice: DeviceChoice) -> int:
    from fireside_engine.backends.torch.cards import free_memory

    card = choice.device
    return card.free if card.simulated else free_memory(card.kind, card.free)


def require_memory(plan: MemoryPlan, name: str) -> None:
    if not plan.fits:
        remedy = "a smaller context" if plan.total - plan.cache < plan.available else "a smaller model"
        raise ModelError(
            f"{name} needs {plan.total / 1e9:.1f} GB of memory with a context of {plan.context_size} tokens, and "
            f"{plan.available / 1e9:.1f} GB are free. Choose {remedy}, or close other programs."
        )


def build(
    plan: MemoryPlan, graph: Graph, files: ModelFiles, sizes: Sequence[PoolSize], threads: int, report: Progress
) -> Backend:
    from fireside_engine.backends.cpu.backend import CpuBackend

    context, capacities = plan.context_size, [each.capacity for each in sizes]
    if plan.device.kind == "reference":
        from fireside_engine.backends.torch.reference import ReferenceBackend

        return ReferenceBackend(graph, files, threads, roomy=plan.roomy)
    if not plan.device.is_card:
        return CpuBackend(graph, files, context, capacities, threads, report)

    from fireside_engine.backends.torch.backend import CardBackend
    from fireside_engine.backends.torch.cards import open_card

    on_card = {op for portion in portions(graph)[plan.moved :] for op in portion}
    stages, host = cut(graph, on_card), None
    card = open_card("cpu" if plan.device.simulated else plan.device.kind, plan.kernels)
    if plan.moved:
        part, own = share(graph, set(graph.ops) - on_card), [stage for stage in stages if not stage.on_card]
        host = CpuBackend(part, files, context, capacities, threads, report, own)
    try:
        pools = [(each.conversation + each.spare, each.capacity) for each in sizes]
        return CardBackend(share(graph, on_card), stages, files, card, host, context, plan.rows, pools, threads, report)
    except BaseException as error:
        for each in error, error.__cause__:  # whoever keeps the error must not keep the video memory
            traceback.clear_frames(each.__traceback__ if each else None)
        with suppress(RuntimeError):
            card.release()
        if host:
            host.close()
        raise
