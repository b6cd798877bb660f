"""Fine-tune a small LLaMA with peft's LoRA, beside eager. Without a GPU, an H100 is simulated.

python examples/finetune.py --steps 20
"""

import argparse
import copy
from collections.abc import Callable, Iterator

import peft
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

import inductor_ext  # noqa: F401  (registers the backend in a checkout that is not installed)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 512
# A model this small would stay with Inductor by default, so `claim` takes all that is supported.
OPTIONS = {"simulate": "h100", "claim": "all", "chunk_loss": True}


def small_llama() -> nn.Module:
    """Random bfloat16 weights, with peft's default adapters, which are float32."""
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.1,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).train()


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    """Only the loss leaves. The model's whole output would keep the logits alive."""
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train(model: nn.Module, loss_of: Callable[..., Tensor], tokens: Tensor, steps: int) -> Iterator[float]:
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-3)
    for _ in range(steps):
        loss = loss_of(model, tokens)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    model, tokens = small_llama(), torch.randint(VOCABULARY, (2, 16), device=DEVICE)
    compiled = torch.compile(loss_of, backend="inductor_ext", options=OPTIONS)
    runs = train(copy.deepcopy(model), loss_of, tokens, steps), train(model, compiled, tokens, steps)
    print("step   eager    ours")
    for step, (eagers, ours) in enumerate(zip(*runs, strict=True), start=1):
        print(f"{step:4}  {eagers:6.3f}  {ours:6.3f}", flush=True)


if __name__ == "__main__":
    main()
