"""The steps of a random program that aim at the conditions of the rewrites.

Each writes a form that a rewrite looks for, with something that may make the rewrite wrong: a lossy cast, a
write after a read, an extreme value or a second stream. An output is what such a fault would change most.
"""

import math

import torch

from tests.fuzz.layers import require

_FILLS = ("-1e4", "-1e9", "-1e30", "torch.finfo(torch.float32).min")
_LOSSY_CASTS = ("torch.int32", "torch.int8", "torch.bool", "torch.float8_e4m3fn", "torch.float8_e5m2")
_LIMITS = {torch.int32: 2**31 - 1, torch.int64: 2**63 - 1}


class Conditions:
    def aimed_steps(self):
        either = (
            self.smoothed_loss,
            self.confident_head,
            self.pairs_with_many_readers,
            self.pairs_with_many_readers,
        )
        if self.gradients:
            return *either, *[self.read_then_written] * 3, self.margin, self.margin
        attentions = self.attention_with_casts, self.attention_with_bounds
        return *either, *attentions, *attentions, self.common_offset, self.on_a_side_stream, self.selection

    def _heads(self, dtype):
        """Fresh queries, keys and values, so that nothing has rounded them before a cast."""
        batch, width = (self.pick((1, 2)), self.pick((1, 2))), self.pick((16, 24))
        queries, keys = self.pick((1, 5, self.n, 70)), self.pick((self.n, 33, 70, 300))
        return [self.input((*batch, count, width), dtype) for count in (queries, keys, keys)]

    def attention_with_casts(self, x):
        """An operand is cast, and something else may read it too. Or the probabilities are."""
        dtype = self.pick((x.dtype, torch.float32))
        q, k, v = self._heads(dtype)
        if self.chance(0.4):
            cast = self.pick(("torch.float8_e4m3fn", "torch.float8_e5m2", "torch.bfloat16"))
            weights = f"({q} @ {k}.mT * 0.125).softmax(-1).to({cast}).to({q}.dtype)"
            self.let(f"{weights} @ {v}{self.pick(('', '.abs()'))} * 8")
            self.ties_may_flip = True
            return
        cast = f"{k}.to({self.pick(_LOSSY_CASTS)}).to({k}.dtype)"
        y = self.let(self.pick((cast, cast, f"{k}.div(2, rounding_mode='floor')", f"{k} * {v}[..., :1]")))
        y.used = True
        operands = [self.pick((y, y, v)) for _ in "qkv"]
        scores = f"({operands[0]} @ {operands[1]}.mT * 0.125)"
        if self.chance(0.4):
            scores += f".masked_fill({y}[..., 0][..., None, :] > 1, -1e4)"
        self.let(f"{scores}.softmax(-1) @ {operands[2]}{self.pick((f' + {y}', f' * {y}', ''))}")

    def attention_with_bounds(self, x):
        """A mask compares positions with a number that may be at the limits of its dtype."""
        (q, k, v), dtype = self._heads(x.dtype), self.pick((torch.int64, torch.int64, torch.int32))
        limit = _LIMITS[dtype]
        numbers = (0, 3, 20, -2, limit, limit, limit - 1, limit - 9, -limit - 1, -limit + 4, limit // 2 + 1)
        a, b = (self.number(self.pick(numbers), dtype) for _ in "ab")
        row = f"arange({q}.shape[-2], dtype={dtype})[:, None]"
        key = f"arange({k}.shape[-2], dtype={dtype})"
        tests = (
            *(f"{row} - {key} <= {a}", f"{key} < {a}", f"{key} <= {row} + {a}", f"{key} > {row} - {a}"),
            *(f"{row} + {a} - {key} < 9", f"{key} + {a} <= {row} + {b}", f"{key} - {a} < {b}"),
            f"({row} + {a}) * 2 >= {key}",
        )
        kept = f"({self.pick(tests)})" + f" & ({row} >= {key})" * self.chance(0.5)
        scores = f"({q} @ {k}.mT * 0.25).masked_fill(~({kept}), -torch.inf)"
        fused = f"F.scaled_dot_product_attention({q}, {k}, {v}, ({kept}) & ({row} >= 0))"
        self.let(self.pick((fused, f"({scores}.softmax(-1) @ {v}).nan_to_num(3.0)")))

    def _logits(self, dtype, depth=None):
        """A head's product, and labels that mostly name the columns that the bias favours."""
        rows, width = self.pick((self.n, 8, 33)), self.pick((257, 512, 601)) * self.growth
        states = self.input((rows, depth or self.pick((16, 40))), dtype, plain=True)
        bias = self.input((width,), dtype, plain=True, frozen=self.chance(0.7))
        weight = self.weight(states, width, states.shape[-1])
        labels = self.input((rows, 1), torch.int64, plain=True, below=2)
        return f"F.linear({states}, {weight}, {bias})", labels, bias

    def smoothed_loss(self, x):
        """Some rows are masked by a finite fill, or all the logits share an offset."""
        z, labels, bias = self._logits(x.dtype)
        hidden = self.input(labels.shape, torch.bool)
        z += ".to(F32)" + self.pick((*(f".masked_fill({hidden}, {fill})" for fill in _FILLS), ".add(65536)"))
        classes = f"{self.input(bias.shape, torch.float32, frozen=True)}.abs()"
        settings = f"label_smoothing=0.25, reduction='none', weight={self.pick((None, classes))}"
        forms = (
            *[f"F.cross_entropy({z}, {labels}[:, 0], {settings})"] * 3,
            f"({z}.log_softmax(-1) * {classes}).mean(-1)",
            f"({z} - {z}.amax(-1, keepdim=True)).mean(-1)",
        )
        self.let(self.pick(forms))

    def confident_head(self, x):
        """No log-probability is above zero, and some element equals the maximum."""
        z, labels, bias = self._logits(self.pick((x.dtype, torch.bfloat16)))
        boost = f"(arange({bias}.shape[0]) == 0) * 40"
        z = self.let(f"({z} + {boost}) {self.pick(('/ 0.7', '* 1.3', '/ 0.7 + 0.3'))}", large=True)
        z.used, picked, total = True, f"{z}.gather(-1, {labels})", f"{z}.logsumexp(-1, keepdim=True)"
        forms = (
            *(f"({picked} - {total}).relu()", f"({picked}.to(F32) - {total}.to(F32)).relu()"),
            *(f"(-{total} + {picked}).relu()", f"({z} - {total}).relu().sum(-1)"),
            f"({z} == {z}.amax(-1, keepdim=True)).any(-1).to(F32)",
        )
        self.let(f"{self.pick(forms)}.detach() * 16")

    def margin(self, x):
        """The gradient of a maximum has to find it among the logits, however they were added up."""
        z, labels, _ = self._logits(torch.float32, depth=self.pick((32, 512, 1024)))
        z = self.let(z + self.pick(("", "", " * 0.3 + 0.1", " / 0.7")), large=True)
        z.used = True
        self.let(f"{z}.{self.pick(('amax', 'amin'))}(-1, keepdim=True) - {z}.gather(-1, {labels})")
        self.options.update(self.pick(({}, {"chunk_loss": True}, {"chunk_loss": True})))

    def read_then_written(self, x):
        """A tensor that eager's backward pass does not read is written, in the program or after it."""
        require(len(x.shape) == 2)
        form = self.pick(("gathered", "gathered", "unpacked", "bias"))
        if form == "bias":
            z, labels, written = self._logits(x.dtype)
            require(written.name in self.frozen)
            self.let(f"F.cross_entropy({z}.to(F32), {labels}[:, 0], reduction='none')")
            self.options.update(chunk_loss=self.chance(0.7))
        elif form == "gathered":
            written = self.input((self.pick((4, 50)), x.shape[-1]), x.dtype, plain=True, frozen=True)
            rows = self.input((self.pick((3, 16, 40)),), torch.int64, below=4)
            self.let(f"({written}[{rows}] @ {self.weight(x, x.shape[-1], 16)}).tanh()")
        else:
            written = self.input((self.pick((16, 40)), x.shape[-1]), torch.int8, plain=True)
            scale = self.input((written.shape[0], 1), x.dtype, scale=0.125, frozen=True)
            self.let(f"F.linear({x}, {written}.to({x}.dtype) * {scale})")
        if self.chance(0.5):
            self.lines.append(f"{written}.neg_()")
        else:
            self.written_later.append(written.name)

    def pairs_with_many_readers(self, x):
        """A matrix that each reader may compute again. If it is square, its rows can pass for its columns."""
        rows = self.pick((70, 101, 130)) * self.growth
        batch, columns = self.pick(((), (2,))), self.pick((rows, rows, 90 * self.growth))
        q, k, v = (self.input((*batch, count, 16), x.dtype, scale=0.5) for count in (rows, columns, columns))
        gaps = f"(arange({q}.shape[-2])[:, None] - arange({k}.shape[-2]))"
        work = ("", " * 0.3", ".tanh() * 5", f" * {q}[..., :1].abs()", f" - {gaps}.abs().to({q}.dtype) / 16")
        scale = self.pick(("", "", " * 0.3", " * 9.1"))
        z = self.let(f"({q}{scale} @ {k}.mT){self.pick(work)}", large=True)
        z.used, hidden = (
            True,
            self.pick((f"{gaps} < 0", f"({gaps} < 0) | ({gaps} > 30)", f"{gaps}.abs() % 99 > 40")),
        )
        masked, zeroed = (f"{z}.masked_fill({hidden}, {fill})" for fill in ("-torch.inf", 0))
        forms = (
            *(f"{masked}.softmax(-1) @ {v}", f"{z}.softmax(-2) @ {v}", f"{z}.softmax(-1).mT @ {q}"),
            *(
                f"F.silu({zeroed}) @ {v} / 16",
                f"({zeroed}.square() / 64).mT @ {q}",
                f"{masked}.logsumexp(-1)",
            ),
            f"torch.cat([{masked}, {q}[..., :1]], -1).softmax(-1)[..., :-1] @ {v}",
            *(f"{z}.logsumexp(-2)", f"{z}.square().mean((-1, -2))", f"{z}.diagonal(0, -2, -1) * 2"),
            f"({z} - {z}.mean(-1, keepdim=True) - {z}.mean(-2, keepdim=True)) @ {v} / 16",
            f"{z}.exp() @ {v} / {z}.exp().sum(-1, keepdim=True)",
            f"({z} * ({z}.mean(-1) + {q}[..., 0]).unsqueeze({-2 if rows == columns else -1})).sum(-1) / 16",
        )
        for form in self.rng.sample(forms, self.pick((1, 1, 2, 3))):
            self.let(form)

    def selection(self, x):
        """Only the values of a top k, since ties leave its indices open."""
        z, *_ = self._logits(x.dtype)
        scores = self.pick((z, f"{z}[:, :60]", f"({z} * 0.5).sigmoid()", f"{z}[:, :40].softmax(-1)"))
        if self.chance(0.3):
            points = self.input((self.pick((20, 70)), self.pick((3, 12))), torch.float32)
            others = self.input((40, points.shape[1]), torch.float32)
            scores = f"torch.cdist({points}, {others}, {self.pick((1, 2))})"
        self.let(f"{scores}.topk({self.pick((1, 3, 8))}, largest={self.chance(0.7)}).values")

    def common_offset(self, x):
        """Rows of large numbers, which differ by little or not at all."""
        y = self.input((self.pick((3, self.n)), self.pick((24, 100, 1000, 20001))), torch.float32, plain=True)
        equal = f"({y}[:, :1] * {self.pick(('1e6', '1e26', '7e37'))}).to(F32).expand({y}.shape).contiguous()"
        forms = (f"{equal}.var(-1)", f"F.layer_norm({equal}, {y}.shape[-1:]).abs().amax(-1)")
        forms += (f"({y} + 16384).var(-1)", f"({y} + 16384).softmax(-1).amax(-1)", f"({y} + 16384).std(-1)")
        self.let(self.pick(forms))

    def on_a_side_stream(self, x):
        """One step runs on a second stream, while the first goes on reading the same tensor."""
        require(len(x.shape) >= 2)
        x = self.let(f"{x} @ {self.weight(x, x.shape[-1], self.pick((16, 40)))}")
        x.used = True
        self.lines.append("SIDE.wait_stream(torch.cuda.current_stream())")
        self.pick((self.matmul, self.reduction, self.norm))(x)
        self.lines.append("with torch.cuda.stream(SIDE):")
        first = len(self.lines)
        self.pick((self.matmul, self.siblings, self.reduction, self.norm))(x)
        if self.chance(0.5) and math.prod(self.values[-1].shape) == math.prod(x.shape):
            self.let(f"{self.values[-1]}.reshape({x}.shape) + {x}")
        require(len(self.lines) > first)
        self.lines[first:] = (f"    {line}" for line in self.lines[first:])
        self.lines.append("torch.cuda.current_stream().wait_stream(SIDE)")
