"""Branches, loops and early exits, against what Python itself does with the same source."""

import linecache
import random

import pytest
import torch

import despina
import despina.language as tl


@despina.jit
def tabulate(out, function: tl.constexpr):
    n = tl.program_id(0)
    tl.store(out + n, function(n))


def check_against_python(function, device, count=12):
    out = torch.full((count,), -999, dtype=torch.int32, device=device)
    tabulate[(count,)](out, function, num_warps=1)
    assert out.tolist() == [function.fn(n) for n in range(count)], function.src


@despina.jit
def early_returns(n):
    if n < 2:
        return -1
    doubled = n * 2
    if n > 4:
        if n % 3 == 0:
            return doubled
        doubled += 100
    elif n == 3:
        return 33
    return doubled + 1


@despina.jit
def break_and_continue(n):
    total = 0
    for i in range(20):
        if i % 2 == 1:
            continue
        if i > n:
            total += 1000
            break
        total += i
    return total


@despina.jit
def return_from_nested_loops(n):
    for i in range(n, 0, -2):
        j = 0
        while j < i:
            j += 1
            if i * j == 12:
                return i * 100 + j
    return -n


@despina.jit
def endless_while(n):
    steps, value = 0, n + 1
    while True:
        if value == 1:
            break
        value = value // 2 if value % 2 == 0 else 3 * value + 1
        steps += 1
    return steps


@despina.jit
def unrolled_with_exits(n):
    total = 0
    for weight in (3, 5, 7, 11):
        last = weight * n
        if last > 30:
            break
        if n % 4 == 0:
            continue
        total += last
    return total * 100 + last


@despina.jit
def assigning_test_and_last_index(n):
    total = 0
    while (rest := n - total) > 2:
        total += rest // 2
    for i in range(1, n + 2, 3):
        total += i
    return total * 100 + i


@despina.jit
def index_after_a_break(n):
    for i in range(100):
        if i * i > n:
            break
    j = 0
    for _ in range(3):
        j += i
        if n % 2 == 0:
            for j in range(n % 3):  # noqa: B007
                pass
    return i * 100 + j


@despina.jit
def bounds_near_the_limit(n):
    count = 0
    for _ in range(2147483647 - n, 2147483647, 5):
        count += 1
        if count > 50:
            break
    return count


@despina.jit
def swapped_tuple(n):
    pair = (0, 1)
    for _ in range(n):
        pair = (pair[1], pair[0] + pair[1])
    return pair[0] if 2 < n <= 9 or not n else -pair[1]


@pytest.mark.parametrize(
    "function",
    [
        early_returns,
        break_and_continue,
        return_from_nested_loops,
        endless_while,
        unrolled_with_exits,
        assigning_test_and_last_index,
        index_after_a_break,
        bounds_near_the_limit,
        swapped_tuple,
    ],
    ids=lambda function: function.__name__,
)
def test_agrees_with_python(backend, function):
    check_against_python(function, backend.device)


def random_block(generator, depth, in_loop):
    def expression():
        left, right = generator.choice("abcn"), generator.choice(["a", "b", "c", "n", "1", "7"])
        return f"({left} {generator.choice('+^*')} {right}) % 23"

    def indented(loop):
        return ["    " + line for line in random_block(generator, depth - 1, loop)]

    lines = []
    for _ in range(generator.randint(1, 3)):
        kind = generator.choice(["assign", "if", "if", "else", "for", "unrolled", "while"] if depth else ["assign"])
        test, index = f"{expression()} {generator.choice('<>')} {generator.randint(4, 18)}", f"i{depth}"
        if kind == "assign":
            lines.append(f"{generator.choice('abc')} = {expression()}")
        elif kind in ("if", "else"):
            lines += [f"if {generator.choice([test] * 6 + ['True', 'False'])}:", *indented(in_loop)]
            lines += ["else:", *indented(in_loop)] if kind == "else" else []
        elif kind == "while":
            lines += [f"w{depth} = 0", f"while w{depth} < n % 4:", f"    w{depth} += 1", *indented(True)]
        else:
            items = "(2, 5)" if kind == "unrolled" else generator.choice(["range(n % 4)", "range(a % 5, 0, -2)"])
            lines += [f"for {index} in {items}:", f"    c += {index}", *indented(True)]
    if generator.random() < 0.35:
        lines.append(generator.choice([f"return {expression()}", *(["break", "continue"] * 2 if in_loop else [])]))
    return lines


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_agree_with_python(seed):
    body = ["a, b, c = n, 3, 5", *random_block(random.Random(seed), 3, False), "return a + 100 * b + 10000 * c"]
    text, name = "def program(n):\n" + "".join(f"    {line}\n" for line in body), f"<program {seed}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope = {}
    exec(compile(text, name, "exec"), scope)
    check_against_python(despina.jit(scope["program"]), "cpu")


def test_a_specialised_one_can_change_in_a_loop(backend):
    @despina.jit
    def kernel(out, step, count):
        for _ in range(count):
            step *= 3
        tl.store(out, step)

    out = torch.zeros(1, dtype=torch.int32, device=backend.device)
    kernel[(1,)](out, 1, 4)
    assert out.item() == 81


def test_the_test_of_a_while_does_not_run_after_a_break(backend):
    @despina.jit
    def kernel(counter):
        rounds = 0
        while tl.atomic_add(counter, 1) < 100:
            rounds += 1
            if rounds == 3:
                break

    counter = torch.zeros(1, dtype=torch.int32, device=backend.device)
    kernel[(1,)](counter)
    assert counter.item() == 3


def test_tiles_pass_through_early_returns(backend):
    @despina.jit
    def scaled(x, mode):
        if mode == 0:
            return x, x + 1
        x = x * 2
        return -x, x

    @despina.jit
    def kernel(x_ptr, out):
        row = tl.program_id(0)
        if row == 2:
            return
        first, second = scaled(tl.load(x_ptr + tl.arange(0, 32)), row)
        tl.store(out + row * 32 + tl.arange(0, 32), first * second)

    x = torch.arange(32.0, device=backend.device)
    out = torch.zeros(3, 32, device=backend.device)
    kernel[(3,)](x, out)
    assert torch.equal(out, torch.stack([x * (x + 1), -4 * x * x, 0 * x]))


def test_map_elementwise_branches_and_loops_for_each_element(backend):
    @despina.jit
    def kernel(out, function: tl.constexpr):
        tl.store(out + tl.arange(0, 16), tl.map_elementwise(function, tl.arange(0, 16)))

    out = torch.zeros(16, dtype=torch.int32, device=backend.device)
    for function in (early_returns, return_from_nested_loops, swapped_tuple):
        kernel[(1,)](out, function)
        assert out.tolist() == [function.fn(n) for n in range(16)]
