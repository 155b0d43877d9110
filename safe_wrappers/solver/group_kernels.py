"""Splitting one problem into groups of inputs that share no row in play, to be solved apart."""

from typing import Any, NamedTuple

from .._runtime.jit import helper, inlined
from .._runtime.pointer_kernels import Matrix, Vector, integers, vector
from .vector_kernels import fill

END = -1


class Groups(NamedTuple):
    """Rows in compressed form, and a union-find forest over the inputs with linked lists per tree."""

    values: Vector
    columns: Vector
    starts: Vector  # row i has the entries from starts[i] to starts[i + 1]
    in_play: Vector
    next_row: Vector
    parent: Vector
    changed: Vector  # at a root: the group has gained a row since it was last solved
    first_row: Vector
    first_input: Vector
    next_input: Vector
    position: Vector  # of an input within its group


def groups_size(k: int, width: int, m: int) -> int:
    return 2 * k * width + 3 * k + 1 + 6 * m


@inlined
def empty_groups(memory: Vector, k: int, width: int, m: int) -> Groups:
    rows_at, inputs_at = 6 * m, 6 * m + 3 * k + 1
    groups = Groups(
        values=vector(memory, inputs_at, k * width),
        columns=integers(memory, inputs_at + k * width, k * width),
        starts=integers(memory, rows_at, k + 1),
        in_play=integers(memory, rows_at + k + 1, k),
        next_row=integers(memory, rows_at + 2 * k + 1, k),
        parent=integers(memory, 0, m),
        changed=integers(memory, m, m),
        first_row=integers(memory, 2 * m, m),
        first_input=integers(memory, 3 * m, m),
        next_input=integers(memory, 4 * m, m),
        position=integers(memory, 5 * m, m),
    )
    groups.starts[0] = 0
    separate(groups)
    return groups


@inlined
def memory_after(groups: Groups) -> Vector:
    return vector(groups.values, len(groups.values) + len(groups.columns), 0)


@inlined
def separate(groups: Groups) -> None:
    """Make each input a group of its own."""
    for j in range(len(groups.parent)):
        groups.parent[j], groups.changed[j] = j, 0


@inlined
def compress(groups: Groups, i: int, values: Vector, columns: Vector) -> None:
    """Store row i, after row i − 1, without its zeros. With no columns, the row is dense."""
    end = groups.starts[i]
    for first in range(0, len(values), 8):
        last, bits = min(first + 8, len(values)), integers(values, first, 8)
        # Dense rows of a crowd are nearly all zeros, so look at eight at a time.
        if last < first + 8 or bits[0] | bits[1] | bits[2] | bits[3] | bits[4] | bits[5] | bits[6] | bits[7]:
            for e in range(first, last):
                groups.values[end], groups.columns[end] = values[e], columns[e] if len(columns) else e
                end += values[e] != 0.0
    groups.starts[i + 1], groups.in_play[i] = end, 0


@inlined
def entries(groups: Groups, i: int) -> Vector:
    return vector(groups.values, groups.starts[i], groups.starts[i + 1] - groups.starts[i])


@inlined
def row_times(rows: Any, i: int, u: Vector) -> float:
    """For any record with `values`, `columns` and `starts`."""
    total = 0.0
    for e in range(rows.starts[i], rows.starts[i + 1]):
        total += rows.values[e] * u[rows.columns[e]]
    return total


@inlined
def _root(groups: Groups, j: int) -> int:
    while groups.parent[j] != j:
        groups.parent[j] = groups.parent[groups.parent[j]]
        j = groups.parent[j]
    return j


@helper
def join(groups: Groups, i: int) -> None:
    """Bring a row that is not empty into play, merging the groups that it touches."""
    root = _root(groups, groups.columns[groups.starts[i]])
    for e in range(groups.starts[i] + 1, groups.starts[i + 1]):
        other = _root(groups, groups.columns[e])
        groups.parent[other], groups.changed[other] = root, 0
    groups.changed[root] = groups.in_play[i] = 1


@helper
def link(groups: Groups) -> None:
    """List the inputs of each changed group, and every row that lies wholly inside it."""
    for j in range(len(groups.parent)):
        groups.first_row[j] = groups.first_input[j] = END
    for j in range(len(groups.parent)):
        root = groups.parent[j] = _root(groups, j)
        groups.next_input[j], groups.first_input[root] = groups.first_input[root], j
    for i in range(len(groups.in_play)):
        start, end = groups.starts[i], groups.starts[i + 1]
        root = groups.parent[groups.columns[start]] if end > start else END
        if root != END and groups.changed[root]:
            inside = True
            for e in range(start + 1, end):
                inside &= groups.parent[groups.columns[e]] == root
            if inside:
                groups.next_row[i], groups.first_row[root], groups.in_play[i] = groups.first_row[root], i, 1


@inlined
def members(first: int, following: Vector, listed: Vector) -> Vector:
    """A linked list, written out."""
    count = 0
    while first != END:
        listed[count], first = first, following[first]
        count += 1
    return vector(listed, 0, count)


@helper
def gather(groups: Groups, rows: Vector, inputs: Vector, block: Matrix) -> None:
    """Write a group's rows as a small dense block."""
    for p in range(len(inputs)):
        groups.position[inputs[p]] = p
    fill(vector(block, 0, len(rows) * len(inputs)), 0.0)
    for r in range(len(rows)):
        for e in range(groups.starts[rows[r]], groups.starts[rows[r] + 1]):
            block[r, groups.position[groups.columns[e]]] += groups.values[e]
