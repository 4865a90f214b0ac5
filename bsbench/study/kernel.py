"""Compute the loss and gradient of small MLPs with Numba, one at a time to stay in the cache.

Activations are [unit, pattern], so that every loop runs along the patterns and is vectorised.
A network's weights are a row: each layer's [unit, input] matrix, and then its bias.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

CHUNK = 704  # patterns at a time: few enough for the cache, and no power of two
NARROW = 16  # with no more units or inputs than this, BLAS spends half its time on copying
# The losses: of logistic outputs against one-hot targets, of logits, and of one linear output.
SQUARED_LOGISTIC, CROSS_ENTROPY, SQUARED = range(3)

# Neither flag assumes that numbers are finite, so a network that blows up gives NaN.
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy"}
exact = numba.njit(fastmath={"contract"}, **_OPTIONS)
any_order = numba.njit(fastmath={"contract", "reassoc"}, **_OPTIONS)
inlined = numba.njit(inline="always")

LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first times k is exact
TO_EXPONENT = 1.5 * 2.0**52 + 1023  # adding it rounds, and leaves an exponent in the lowest bits


class Network(NamedTuple):
    widths: NDArray
    is_relu: bool
    loss: int


class Patterns(NamedTuple):
    """These arrays hold one split of every network, padded to the length of the longest."""

    inputs: NDArray  # [network, value], laid out by `pack`, or else pattern by pattern
    targets: NDArray  # [network, pattern]: a class's number, or a value
    counts: NDArray


@exact
def _exp_as_fraction(x: float) -> tuple[float, float]:
    """Return exp(x) as a numerator and a denominator, accurate to an ulp or two.

    With x = k·ln 2 + r, this is 2^k times the [6/6] Padé approximant of exp(r).
    A call to the library's exp would stop the loop around it from being vectorised.
    """
    x = -700.0 if x < -700.0 else 700.0 if x > 700.0 else x
    shifted = np.float64(x * (1 / math.log(2)) + TO_EXPONENT)
    k = shifted - TO_EXPONENT
    r = x - k * LN2_HIGH - k * LN2_LOW
    square = r * r
    even = 1 + square * (5 / 44 + square * (1 / 792 + square * (1 / 665280)))
    odd = r * (1 / 2 + square * (1 / 66 + square * (1 / 15840)))
    return (even + odd) * np.int64(shifted.view(np.int64) << 52).view(np.float64), even - odd


@exact
def exp(x: float) -> float:
    above, below = _exp_as_fraction(x)
    return above / below


@exact
def logistic(x: float) -> float:
    above, below = _exp_as_fraction(-x)
    return below / (below + above)


@exact
def pack(rows: NDArray, order: NDArray, packed: NDArray) -> None:
    """Copy [pattern, feature] rows into `packed` as consecutive [feature, pattern] chunks."""
    width = rows.shape[1]
    for start in range(0, len(order), CHUNK):
        count = min(CHUNK, len(order) - start)
        chunk = packed[start * width : (start + count) * width].reshape(width, count)
        for pattern in range(count):
            row = rows[order[start + pattern]]
            for feature in range(width):
                chunk[feature, pattern] = row[feature]


@exact
def whole_splits(
    network: Network, data: Patterns, which: NDArray, weights: NDArray, gradients: NDArray
) -> NDArray:
    """Return each network's mean loss and accuracy, and fill `gradients` unless it is empty."""
    scores, scratch = np.empty((len(which), 2)), new_scratch(network, weights)
    for row, number in enumerate(which):
        count = data.counts[number]
        gradient = gradients[row] if len(gradients) else scratch[0, :0]
        loss, hits = sums(
            network,
            data.inputs[number],
            data.targets[number, :count],
            weights[row],
            gradient,
            scratch,
        )
        scores[row, 0], scores[row, 1] = loss / count, hits / count
    return scores


@any_order
def batches(
    network: Network,
    data: Patterns,
    orders: NDArray,
    size: int,
    start: int,
    which: NDArray,
    weights: NDArray,
    gradients: NDArray,
    tallies: NDArray,
) -> None:
    """Compute each network's gradient on one batch. Add its loss, hits and norm to `tallies`."""
    scratch, width = new_scratch(network, weights), network.widths[0]
    inputs = np.empty(size * width, weights.dtype)
    for row, number in enumerate(which):
        order = orders[row, start : min(start + size, data.counts[number])]
        pack(data.inputs[number].reshape(-1, width), order, inputs)
        targets, gradient = data.targets[number][order], gradients[row]
        loss, hits = sums(network, inputs, targets, weights[row], gradient, scratch)
        squares = 0.0
        for place in range(len(gradient)):
            squares += np.float64(gradient[place]) ** 2
        tallies[row, 0] += loss
        tallies[row, 1] += hits
        tallies[row, 2] += math.sqrt(squares)


@exact
def new_scratch(network: Network, weights: NDArray) -> NDArray:
    """Allocate a row for each layer's activations, one for temporaries and one for a gradient."""
    length = max(max(network.widths[1:].max(), 3) * CHUNK, weights.shape[1])
    return np.empty((len(network.widths) + 1, length), weights.dtype)


@exact
def sums(
    network: Network,
    inputs: NDArray,
    targets: NDArray,
    weights: NDArray,
    gradient: NDArray,
    scratch: NDArray,
) -> tuple[float, float]:
    """Return the summed loss and hits, and write the mean loss's gradient to `gradient`."""
    loss, hits, width = 0.0, 0.0, network.widths[0]
    for start in range(0, len(targets), CHUNK):
        count = min(CHUNK, len(targets) - start)
        chunk = inputs[start * width : (start + count) * width].reshape(width, count)
        outputs = _forward(network, chunk, weights, scratch)
        wanted, spare = targets[start : start + count], scratch[-2, : 3 * count].reshape(3, count)
        hits += _hits(outputs, wanted, spare)
        loss += _loss(network.loss, outputs, wanted, spare, 1 / len(targets))
        if len(gradient):
            part = scratch[-1] if start else gradient
            used = _backward(network, chunk, weights, outputs, part, scratch)
            for place in range(used if start else 0):
                gradient[place] += part[place]
    return loss, hits


@exact
def _forward(network: Network, inputs: NDArray, weights: NDArray, scratch: NDArray) -> NDArray:
    """Return the logits, and leave layer n's activations in `scratch[n]`."""
    count, layers, start = inputs.shape[1], len(network.widths) - 1, 0
    for layer in range(layers):
        fan_in, units = network.widths[layer], network.widths[layer + 1]
        biases = start + units * fan_in
        totals = scratch[layer, : units * count].reshape(units, count)
        matrix = weights[start:biases].reshape(units, fan_in)
        if units > 1 and min(units, fan_in) <= NARROW:
            _weighted_sums(matrix, inputs, weights[biases : biases + units], totals)
        else:
            np.dot(matrix, inputs, totals)
            for unit in range(units):
                bias = weights[biases + unit]
                for p in range(count):
                    totals[unit, p] += bias
        if layer < layers - 1:
            _activate(scratch[layer, : units * count], network.is_relu)
        inputs, start = totals, biases + units
    return inputs


@exact
def _activate(values: NDArray, is_relu: bool) -> None:
    """Activate a whole layer in one loop, since the tail of each loop is not vectorised."""
    if is_relu:
        for place in range(len(values)):
            values[place] = 0 if values[place] < 0 else values[place]
    else:
        for place in range(len(values)):
            values[place] = logistic(values[place])


@any_order
def _hits(logits: NDArray, targets: NDArray, spare: NDArray) -> float:
    """Count the correct predictions, and leave each pattern's highest logit in `spare[0]`."""
    top, chosen, hits = spare[0], spare[1], 0.0
    for p in range(len(targets)):
        top[p], chosen[p] = logits[0, p], 0
    for unit in range(1, len(logits)):
        for p in range(len(targets)):
            is_higher = logits[unit, p] > top[p]
            top[p] = logits[unit, p] if is_higher else top[p]
            chosen[p] = unit if is_higher else chosen[p]
    for p in range(len(targets)):
        hits += chosen[p] == targets[p]
    return hits


@any_order
def _loss(kind: int, logits: NDArray, targets: NDArray, spare: NDArray, share: float) -> float:
    """Return the summed loss, and replace each logit by `share` times the loss's derivative."""
    (units, count), loss = logits.shape, 0.0
    if kind == SQUARED:
        for p in range(count):
            miss = logits[0, p] - targets[p]
            loss += miss * miss
            logits[0, p] = 2 * share * miss
    elif kind == SQUARED_LOGISTIC:
        scale = 2 * share / units
        _activate(logits.reshape(-1), False)
        for unit in range(units):
            for p in range(count):
                output = logits[unit, p]
                error = output - (1.0 if targets[p] == unit else 0.0)
                loss += error * error
                logits[unit, p] = scale * error * output * (1 - output)
        loss /= units
    else:
        top, total = spare[0], spare[2]
        for p in range(count):
            loss += top[p] - logits[int(targets[p]), p]
            total[p] = 0
        for unit in range(units):
            for p in range(count):
                logits[unit, p] = exp(logits[unit, p] - top[p])
                total[p] += logits[unit, p]
        for p in range(count):
            loss += math.log(total[p])
        for unit in range(units):
            for p in range(count):
                wanted = 1.0 if targets[p] == unit else 0.0
                logits[unit, p] = share * (logits[unit, p] / total[p] - wanted)
    return loss


@any_order
def _backward(
    network: Network,
    inputs: NDArray,
    weights: NDArray,
    deltas: NDArray,
    gradient: NDArray,
    scratch: NDArray,
) -> int:
    """Backpropagate `deltas` into `gradient`, and return the number of weights."""
    count, widths, size = inputs.shape[1], network.widths, 0
    for layer in range(len(widths) - 1):
        size += (widths[layer] + 1) * widths[layer + 1]
    end = size
    for layer in range(len(widths) - 2, -1, -1):
        fan_in, units = widths[layer], widths[layer + 1]
        biases = end - units
        end = biases - units * fan_in
        below = scratch[layer - 1, : fan_in * count].reshape(fan_in, count) if layer else inputs
        is_narrow = min(units, fan_in) <= NARROW
        if is_narrow:
            _dot_products(deltas, below, gradient[end:biases].reshape(units, fan_in))
        else:
            np.dot(deltas, below.T, gradient[end:biases].reshape(units, fan_in))
        for unit in range(units):
            total = deltas.dtype.type(0)
            for p in range(count):
                total += deltas[unit, p]
            gradient[biases + unit] = total
        if layer:  # the activations are replaced by their deltas
            back, outputs = scratch[-2, : fan_in * count], scratch[layer - 1, : fan_in * count]
            matrix = weights[end:biases].reshape(units, fan_in)
            if is_narrow and fan_in > 1:
                _weighted_sums(matrix.T.copy(), deltas, weights[:0], back.reshape(fan_in, count))
            else:
                np.dot(matrix.T, deltas, back.reshape(fan_in, count))
            if network.is_relu:
                for place in range(len(back)):
                    outputs[place] = back[place] if outputs[place] > 0 else 0
            else:
                for place in range(len(back)):
                    outputs[place] = back[place] * outputs[place] * (1 - outputs[place])
            deltas = below
    return size


@any_order
def _weighted_sums(matrix: NDArray, rows: NDArray, biases: NDArray, out: NDArray) -> None:
    """Write `matrix @ rows` plus any biases to `out`, in 2×4 tiles. It needs two units or more."""
    (units, inputs), count, zero = matrix.shape, rows.shape[1], matrix.dtype.type(0)
    for pair in range(0, units, 2):
        unit = min(pair, units - 2)  # with an odd number of units, one is computed twice
        one, two = out[unit], out[unit + 1]
        biased = (biases[unit], biases[unit + 1]) if len(biases) else (zero, zero)
        for p in range(count):
            one[p], two[p] = biased
        for first in range(0, inputs, 4):
            w, x, y, z = _four_rows(rows, first)
            a, b, c, d = _four_weights(matrix, unit, first)
            e, f, g, h = _four_weights(matrix, unit + 1, first)
            for p in range(count):
                one[p], two[p] = (
                    one[p] + a * w[p] + b * x[p] + c * y[p] + d * z[p],
                    two[p] + e * w[p] + f * x[p] + g * y[p] + h * z[p],
                )


@any_order
def _dot_products(deltas: NDArray, rows: NDArray, out: NDArray) -> None:
    """Write `deltas @ rows.T` to `out`, in 2×4 tiles, which fill the registers."""
    units, inputs = out.shape
    for unit in range(0, units, 2):
        other = min(unit + 1, units - 1)
        one, two = deltas[unit], deltas[other]
        for first in range(0, inputs, 4):
            w, x, y, z = _four_rows(rows, first)
            a = b = c = d = e = f = g = h = out.dtype.type(0)
            for p in range(len(one)):
                a, e = a + one[p] * w[p], e + two[p] * w[p]
                b, f = b + one[p] * x[p], f + two[p] * x[p]
                c, g = c + one[p] * y[p], g + two[p] * y[p]
                d, h = d + one[p] * z[p], h + two[p] * z[p]
            for n in range(min(4, inputs - first)):
                out[unit, first + n], out[other, first + n] = (a, b, c, d)[n], (e, f, g, h)[n]


@inlined
def _four_rows(rows: NDArray, first: int) -> tuple[NDArray, ...]:
    """Return four rows from `first` on, repeating the last row past the end."""
    last = len(rows) - 1
    return (
        rows[first],
        rows[min(first + 1, last)],
        rows[min(first + 2, last)],
        rows[min(first + 3, last)],
    )


@inlined
def _four_weights(matrix: NDArray, unit: int, first: int) -> tuple[float, ...]:
    """Return four of a unit's weights from `first` on, with zeros past the end."""
    left, zero = matrix.shape[1] - first, matrix.dtype.type(0)
    return (
        matrix[unit, first],
        matrix[unit, first + 1] if left > 1 else zero,
        matrix[unit, first + 2] if left > 2 else zero,
        matrix[unit, first + 3] if left > 3 else zero,
    )
