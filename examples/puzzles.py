"""The pool table outside dialogue: Latin squares, of which a training set stores a few solutions each.

A cell is an empty square of a puzzle, and its candidates are the digits that some solution puts there. A
stored solution carries one digit for each cell, so a digit that only the other solutions have is never shown.

    python examples/puzzles.py [Beam flags]
"""

import random
import sys
from itertools import permutations

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from turnmill.transforms import CountPool

SIZE, CLUES, PUZZLES, MOST_STORED, PASSES_PER_EPOCH = 4, 3, 200, 12, 5


def latin_squares():
    """Every grid, row by row, that has each digit once in each row and column."""
    grids = [()]
    for _ in range(SIZE):
        grids = [
            grid + row
            for grid in grids
            for row in permutations(range(1, SIZE + 1))
            if all(digit not in grid[column::SIZE] for column, digit in enumerate(row))
        ]
    return grids


def make_puzzles():
    rng, grids = random.Random(0), latin_squares()
    for number in range(PUZZLES):
        model, clues = rng.choice(grids), rng.sample(range(SIZE * SIZE), CLUES)
        solutions = [grid for grid in grids if all(grid[square] == model[square] for square in clues)]
        stored = rng.sample(solutions, min(rng.randint(2, MOST_STORED), len(solutions)))
        yield {"number": number, "clues": clues, "solutions": solutions, "stored": stored}


def pairs_of(puzzle, which):
    """A (cell, candidate) pair for each empty square of each of these solutions."""
    for grid in puzzle[which]:
        for square, digit in enumerate(grid):
            if square not in puzzle["clues"]:
                yield (puzzle["number"], square), digit


def print_table(pool):
    print(f"{pool['cells']:,} cells have {pool['mean_candidates']:.2f} possible digits on average.")
    print(" c  pairs  sightings in an epoch")
    for c, (pairs, sightings) in enumerate(zip(pool["histogram"], pool["sightings"], strict=True)):
        print(f"{c:2}{'+' if c == 7 else ' '} {pairs:5}  {sightings:.1f}")
    print(f"The mean of c is {pool['mean_count']:.3f}, and {pool['never_shown_share']:.1%} are never shown.")


def main(*flags):
    # Beam's default runner downloads Prism. This one is built in, and a later --runner replaces it.
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *flags])) as pipeline:
        puzzles = pipeline | beam.Create(make_puzzles())
        inputs = {
            "pairs": puzzles | "Stored" >> beam.FlatMap(pairs_of, "stored"),
            "possible": puzzles | "Possible" >> beam.FlatMap(pairs_of, "solutions"),
        }
        inputs | CountPool(passes=PASSES_PER_EPOCH) | beam.Map(print_table)


if __name__ == "__main__":
    main(*sys.argv[1:])
