"""The steps of a random program that are whole layers. `generate` has the rest, and what these call."""

import math

import torch

FLOATS = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}
_BLOCK = 128


class Unsuitable(Exception):
    """A step does not apply to the value that it drew."""


def require(condition):
    if not condition:
        raise Unsuitable


class Layers:
    def attention(self, x):
        """`x` is the queries. Some spellings miss being attention by a little."""
        require(len(x.shape) >= 2 and x.dtype in FLOATS and all(x.shape))
        (*heads, queries, width), keys = x.shape, self.pick((self.size(), self.size(), 70, 300 * self.growth))
        group = self.pick([each for each in (1, 2, 3, 4) if heads and heads[-1] % each == 0] or [1])
        heads[-1:] = [each // group for each in heads[-1:]]
        k = self.weight(x, *heads, keys, width)
        v = self.input((*heads, keys, self.pick((width, width, self.size()))), x.dtype)
        row, key = f"arange({x}.shape[-2])[:, None]", f"arange({k}.shape[-2])[None]"
        loaded = self.input(self.pick(((), (*x.shape[:-2], 1, 1))), torch.int64, below=keys + 2)
        tests = (
            *(
                f"({key} <= {row} + {self.pick((0, 2, -1, 60))})",
                f"({row} - {key} < {self.pick((1, 5, 20))})",
            ),
            *(f"({key} < {loaded})", f"~({key} > {row} + {loaded})", f"({key} + 9 >= {loaded} - {row})"),
            *(f"({key} % 3 != 1)", f"({self.input((queries, keys), torch.int8)} < 3)"),
        )
        kept = self.pick((" & ", " & ", " | ")).join(self.rng.sample(tests, self.pick((1, 1, 2))))
        k, v = (f"{each}.repeat_interleave({group}, -3)" if group > 1 else f"{each}" for each in (k, v))
        if self.chance(0.45):
            how = self.pick(("", ", is_causal=True", f", {kept}", f", {kept}, scale=0.5"))
            shaped = ("{}[None, None]", "{}[None]", "{}", "{}[0]")[len(x.shape) - 2].format
            self.let(f"F.scaled_dot_product_attention({shaped(x)}, {shaped(k)}, {shaped(v)}{how})")
            return
        scores = f"({x} @ {k}.mT{self.pick(('', ' * 0.5', ' / -2', f' + {self.input((keys,), x.dtype)}'))})"
        scores += self.pick(("", ".tanh()", f".masked_fill(~({kept}), -torch.inf)", f".where({kept}, -1e4)"))
        softmax = self.pick(
            (*[".softmax(-1)"] * 3, f".float().softmax(-1).to({x}.dtype)", ".softmax(-1).tril()")
        )
        self.let(f"({scores}{softmax} @ {v}).nan_to_num(3.0)")

    def chain(self, x):
        """Two products with only pointwise work between them, so that one may be the other's inner loop."""
        require(len(x.shape) >= 2 and x.dtype in FLOATS and all(x.shape))
        hidden, batch = self.pick((self.size(), 70, 300)), self.pick(((), x.shape[:-2]))
        inner = f"({x}{self.pick(('', '', ' * 0.5'))} @ {self.weight(x, *batch, x.shape[-1], hidden)})"
        bias = f"{self.input((hidden,), x.dtype)}"
        steps = (
            "{0}",
            "{0}.relu()",
            "({0} + {1}).sigmoid()",
            "F.silu({0}).tril()",
            "({0} + {1}).cos()[..., 1:, :]",
        )
        inner, scale = self.pick(steps).format(inner, bias), 2.0 ** -round(math.log2(max(hidden, 1)) / 2)
        outer = self.input((*batch, hidden, self.size()), x.dtype, scale=scale)
        self.let(self.pick((f"{inner} @ {outer}", f"{inner} @ {outer}", f"{outer}.mT @ {inner}.mT")))

    def adapter(self, x):
        """A thin product beside a deep one."""
        require(len(x.shape) >= 2 and x.dtype in FLOATS)
        k, n, rank, dtype = (
            x.shape[-1],
            self.size(),
            self.pick((1, 4, 8, 20)),
            self.pick((x.dtype, torch.float32)),
        )
        deep = f"({x} @ {self.weight(x, k, 96)}).tanh()"
        down, up = (self.input(shape, dtype, scale=0.125) for shape in ((96, rank), (rank, n)))
        thin = f"{deep}.to({down}.dtype) @ {down} @ {up}{self.pick(('', ' * 2', '.abs()'))}"
        self.let(f"({deep} @ {self.input((96, n), x.dtype, scale=0.125)} + {thin}).to({x}.dtype)")

    def head(self, x):
        """A product that is wider than a tile, of which only statistics of each row are kept."""
        require(
            len(x.shape) in (2, 3)
            and x.dtype in FLOATS
            and 1 < math.prod(x.shape[:-1]) <= 100 * self.growth**2
        )
        width = self.pick((257, 300, 512, 601)) * self.growth
        bias = self.input((width,), x.dtype) if self.chance(0.3) else None
        z = f"F.linear({x}, {self.weight(x, width, x.shape[-1])}, {bias})"
        z += self.pick(("", ".to(F32)", ".to(F32)", ".tanh().mul(3)", ".div(0.7)"))
        labels = f"{self.input(x.shape[:-1], torch.int64, below=width)}"
        if self.chance(0.3):
            z, labels = f"{z}[..., :-1, :]", f"{labels}[..., 1:]"
        settings = self.pick(("", ", reduction='none'", ", reduction='sum'", ", label_smoothing=0.1"))
        forms = (
            f"F.cross_entropy({z}.flatten(0, -2), {labels}.flatten(){settings})",
            f"F.cross_entropy({z}.flatten(0, -2), {labels}.flatten() % 5, ignore_index=4{settings})",
            *(f"{z}.{op}(-1).gather(-1, {labels}[..., None])" for op in ("log_softmax", "softmax")),
            *(f"{z}.{op}(-1)" for op in ("logsumexp", "var", "square().mean")),
        )
        self.let(self.pick(forms))

    def _of_depth(self, x, depth):
        """Rows of a width that a format divides."""
        require(len(x.shape) >= 2 and x.dtype in FLOATS and all(x.shape))
        return f"({x} @ {self.weight(x, x.shape[-1], depth)}).tanh()"

    def narrow_weights(self, x):
        n, k = self.size(), self.pick((32, 96, 384))
        rows, group = self._of_depth(x, k), self.pick([each for each in (8, 12, 32, 128, k) if k % each == 0])
        byte, word = (
            self.input((n, k // 2), torch.uint8, below=256),
            self.input((n, k // 8), torch.int32, below=2**31 - 1),
        )
        halves = self.pick((f"[{byte} & 15, {byte} >> 4]", f"[{byte} >> 4, {byte} % 16]"))
        shifts = f"arange({self.pick(('0, 32, 4', '28, -1, -4'))}, dtype=torch.int32)"
        codes = self.pick(
            (
                *(f"torch.{join}({halves}, -1)" for join in ("stack", "stack", "cat")),
                f"(({word}[..., None] >> {shifts}) & 15)",
                f"{self.input((16,), torch.float32)}[torch.stack({halves}, -1).long()]",
                *(f"{self.input((n, k), dtype)}" for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)),
            )
        )
        dtype = self.pick((x.dtype, torch.float32))
        zero, scale = (self.input((n, k // group, 1), dtype, scale=each) for each in (1.0, 2.0**-7))
        shifted = self.pick(("", " - 8", f" - {zero}"))
        weight = f"({codes}.to({scale}.dtype).reshape(-1, {k // group}, {group}){shifted})"
        self.let(f"F.linear({rows}, ({weight} * {scale}).flatten(1).to({x}.dtype))")

    def fp8_product(self, x):
        """Only inputs are FP8. A rounding to it would make a small difference a large one."""
        require(len(x.shape) == 2 and x.dtype in FLOATS and all(x.shape) and not self.gradients)
        m, n, k = x.shape[0], self.pick((16, 32, 80, 144)), self.pick((16, 64, 256, 272))
        a, b = (self.input((rows, k), torch.float8_e4m3fn, plain=True) for rows in (m, n))
        shapes = self.pick((((), ()), ((m, 1), (1, n))))
        if k > _BLOCK and self.chance(0.6):
            depths, columns = (math.ceil(each / _BLOCK) for each in (k, n))
            shapes = (m, depths), (depths, self.pick((columns, n)))
            self.claims = ("all",)  # Left to Inductor, it could not run on a CPU.
        scales = ", ".join(f"{self.input(shape, torch.float32, plain=True, scale=0.25)}" for shape in shapes)
        a, b = (f"{each}.to(E4M3)" for each in (a, b))
        product = (
            f"torch._scaled_mm({a}, {b}.t(), {scales}, out_dtype=BF16, use_fast_accum={self.chance(0.5)})"
        )
        self.let(f"{product} * {x}[:, :1]")

    def experts(self, x):
        count, n, k = self.pick((1, 3, 8)), self.pick((8, 16, 40)), self.pick((16, 72))
        rows = f"{self._of_depth(x, k)}.flatten(0, -2)"
        require(not self.gradients)
        chosen = f"{self.input(x.shape[:-1], torch.int64, below=count)}.flatten()"
        if x.dtype != torch.bfloat16 or self.chance(0.3):
            w = self.input((count, n, k), x.dtype, scale=0.125)
            self.let(self.pick((f"{w}[{chosen}] @ {rows}[..., None]", f"{rows}[:, None] @ {w}[{chosen}].mT")))
            return
        w = self.input((count, n, k), x.dtype, plain=True, scale=0.125)
        ends = f"({chosen}[:, None] <= arange({count})).sum(0).int()"
        self.let(f"torch._grouped_mm({rows}[{chosen}.argsort(stable=True)], {w}.mT, {ends})")
