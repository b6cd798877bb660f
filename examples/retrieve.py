"""Search a table of embeddings without storing the scores. Without a GPU, an H100 is simulated."""

import torch
import torch.nn.functional as F

import inductor_ext


def search(queries: torch.Tensor, documents: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (queries @ documents.T).topk(10)


def main() -> None:
    full_size = [torch.empty(rows, 768, dtype=torch.bfloat16, device="meta") for rows in (256, 10**6)]
    report = inductor_ext.explain(search, full_size)
    ours, inductors = (totals.peak_bytes / 2**20 for totals in (report.totals, report.inductors_totals))
    print(f"A million documents on an H100: {ours:.0f} MB beside the inputs, for Inductor's {inductors:.0f}")

    if torch.cuda.is_available():
        device, count, asked, options = "cuda", 10**6, 256, {}
    else:
        device, count, asked, options = "cpu", 1000, 3, {"simulate": "h100", "claim": "all"}
    documents = F.normalize(torch.randn(count, 768, dtype=torch.bfloat16, device=device))
    sources = torch.randint(count, (asked,), device=device)
    queries = documents[sources] + 0.02 * torch.randn_like(documents[:asked])
    _, found = torch.compile(search, backend="inductor_ext", options=options)(queries, documents)
    share = (found[:, 0] == sources).float().mean()
    print(f"Found the source of {share:.0%} of the queries among {count:,} documents")


if __name__ == "__main__":
    main()
