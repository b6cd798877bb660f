"""`inductor-ext demo`: compile the toy LLaMA's prefill, and show its kernels, its error and its speed."""

import torch

from inductor_ext.cli import llama
from inductor_ext.cli.bench import print_times
from inductor_ext.measure import accuracy
from inductor_ext.report.explain import explain
from inductor_ext.runtime.devices import LOCAL, named_target
from schedules.target import UnsupportedChip

_SIMULATED = "h100"


def demo() -> int:
    """Returns the exit status: 1 if the logits are less accurate than the project promises."""
    device, target = _choose_device()
    config = llama.SIZES["toy"]
    torch.manual_seed(0)
    model = llama.build(config, device)
    tokens = torch.randint(config.vocabulary, (1, config.max_tokens), device=device)

    print(f"\nToy LLaMA: {config.layers} layers of width {config.width}, {config.max_tokens} tokens, float16")
    print(explain(model, (tokens,), target=target), flush=True)

    ours = torch.compile(
        model, backend="inductor_ext", options={"simulate": target} if device == "cpu" else None
    )
    errors = accuracy.errors(ours(tokens), model(tokens), accuracy.in_float64(model, (tokens,)))
    _print_errors(errors)

    if device == "cuda":
        print_times({"eager": model, "Inductor": torch.compile(model), "inductor_ext": ours}, (tokens,))
    else:
        print("\nNothing was timed: the times above are predicted, and only a GPU can measure them.")
    return 0 if errors.acceptable else 1


def _choose_device() -> tuple[str, str]:
    """Where to run, and the target to list the kernels for."""
    reason = "No GPU was found"
    if torch.cuda.is_available():
        try:
            print(f"Running on {named_target(LOCAL).chip.name}.")
        except UnsupportedChip as error:
            reason = str(error)
        else:
            return "cuda", LOCAL
    print(f"{reason}: simulating an {_SIMULATED.upper()} on the CPU.")
    return "cpu", _SIMULATED


def _print_errors(errors: accuracy.Errors) -> None:
    print("\nRelative error of the logits, in norm")
    print(f"  ours against eager     {errors.against_eager:.2e}")
    print(f"  ours against float64   {errors.against_float64:.2e}")
    print(f"  eager against float64  {errors.eager_against_float64:.2e}")
    verdict = "passed: within" if errors.acceptable else "FAILED: not within"
    print(f"  {verdict} {accuracy.TIMES_EAGERS_ERROR} times eager's error against float64", flush=True)
