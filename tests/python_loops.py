"""Functions with Python's loops and branches. Each takes a vector of small whole floats.

Their sums are exact in any order, so every executor must give plain Python's bits.
"""

import math

import numpy as np

LOOPS = {}
X = np.array([3, -1, 4, 1, -5, 9, 2, -6, 5, 3, -5, 8, 9, -7, 9, 3, 2, 3, -8, 4, 6], float)


def case(function):
    LOOPS[function.__name__] = function
    return function


@case
def recurrence(x):
    out = np.empty_like(x)
    out[0] = x[0]
    for i in range(1, len(x)):
        out[i] = x[i] - out[i - 1]
    return out


@case
def triangle(x):
    table = np.zeros((len(x), len(x)))
    for i in range(len(x)):
        for j in range(i + 1):
            table[i, j] = x[i] * x[j] if x[j] > 0 else max(x[i], x[j])
    return table


@case
def steps_that_data_counts(x):
    steps = np.zeros(len(x), np.int64)
    for i, start in enumerate(x):
        n = abs(int(start)) + 1
        while n != 1:
            n = 3 * n + 1 if n & 1 else n >> 1
            steps[i] += 1
    return steps


@case
def slices_from_data(x):
    total = 0.0
    for i in range(len(x)):
        total += x[i : i + abs(int(x[i]))].sum()
    return total


@case
def exits(x):
    total = 0.0
    for value in x:
        if value < 0:
            continue
        if total > 30:
            break
        total += value
    else:
        return -total
    return total


@case
def early_return(x):
    for i in range(len(x)):
        for j in range(i):
            if x[i] + x[j] == 17:
                return i * 100 + j
    return -1


@case
def buffers_that_swap(x):
    old, new = x.copy(), np.zeros_like(x)
    for _ in range(11):
        new[1:-1] = np.maximum(old[2:], old[:-2]) - 1
        old, new = new, old
    return old


@case
def shifts_in_place(x):
    y = x.copy()
    for i in range(len(y) - 1):
        y[i + 1 :] -= np.sign(y[i:-1])
    return y


@case
def counts_by_data(x):
    counts = np.zeros(10, np.int32)
    for value in x:
        counts[int(value)] += 1
    return counts


@case
def rows_that_are_stacked(x):
    rows, state = [], x[:3]
    for value in x:
        state = np.array([state[1], state[2], math.fabs(state[0] - value)])
        rows.append(state)
    return np.array(rows)


@case
def list_that_a_while_grows(x):
    found, at = [0.0], 0
    while at < len(x) and found[-1] < 40:
        found.append(found[-1] + abs(float(x[at])))
        at += 1
    return np.array(found[::-1])


@case
def list_as_a_stack(x):
    rising = [x[0]]
    for value in x:
        while len(rising) > 1 and rising[-1] > value:
            rising.pop()
        rising.append(value)
    return np.array(rising)
