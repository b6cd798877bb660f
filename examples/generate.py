"""Generate text with a Hugging Face model, compiled by inductor_ext. Without a GPU, an H100 is simulated.

python examples/generate.py "The capital of France is" --tokens 2
"""

import argparse
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, StaticCache

import inductor_ext  # noqa: F401  (registers the backend in a checkout that is not installed)


@torch.no_grad()
def generate(
    model: PreTrainedModel, prompt: torch.Tensor, count: int, mode: str
) -> Iterator[tuple[int, torch.Tensor]]:
    """Each token, with the logits that it was chosen from. A CUDA graph's next step overwrites those."""
    cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)

    def next_token(tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(tokens, past_key_values=cache).logits[:, -1:]
        return logits.argmax(-1), logits

    # The prompt runs once, in eager, and allocates the cache. The step that repeats is the one to compile.
    if prompt.shape[1] > 1:
        next_token(prompt[:, :-1])
    if prompt.is_cuda:
        step = torch.compile(next_token, backend="inductor_ext", mode=mode)
    else:
        step = torch.compile(next_token, backend="inductor_ext", options={"simulate": "h100"})
    token = prompt[:, -1:]
    for _ in range(count):
        token, logits = step(token.clone(memory_format=torch.contiguous_format))
        yield int(token), logits


def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=64 if on_gpu else 2, help="how many to generate")
    parser.add_argument(
        "--mode",
        default="default",
        choices=list(torch._inductor.list_mode_options()),
        help="torch.compile's, on a GPU; reduce-overhead replays each step as a CUDA graph",
    )
    args = parser.parse_args(argv)

    device = "cuda" if on_gpu else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids.to(device)
    if not prompt.numel():
        parser.error("the prompt is empty")

    print(args.prompt, end="", flush=True)
    for token, _ in generate(model, prompt, args.tokens, args.mode):
        if token == tokenizer.eos_token_id:
            break
        print(tokenizer.decode([token]), end="", flush=True)
    print()


if __name__ == "__main__":
    main()
