"""Generate text with a Hugging Face model, compiled by inductor_ext. Without a GPU, an H100 is simulated.

python examples/generate.py "The capital of France is" --tokens 2
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import inductor_ext  # noqa: F401  (registers the backend in a checkout that is not installed)


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=64 if on_gpu else 2, help="how many to generate")
    args = parser.parse_args()

    device = "cuda" if on_gpu else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids.to(device)
    if not prompt.numel():
        parser.error("the prompt is empty")
    cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + args.tokens)

    def next_token(tokens: torch.Tensor) -> torch.Tensor:
        return model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)

    # The prompt runs once, in eager, and allocates the cache. The step that repeats is the one to compile.
    if prompt.shape[1] > 1:
        next_token(prompt[:, :-1])
    step = torch.compile(next_token, backend="inductor_ext", options={"simulate": "h100"})
    token = prompt[:, -1:].clone(memory_format=torch.contiguous_format)
    print(args.prompt, end="", flush=True)
    for _ in range(args.tokens):
        token = step(token)
        if token.item() == tokenizer.eos_token_id:
            break
        print(tokenizer.decode(token[0]), end="", flush=True)
    print()


if __name__ == "__main__":
    main()
