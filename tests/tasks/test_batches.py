import numpy as np
import pytest
import torch
from support import plain_batches, task_of
from torch import nn
from torchvision.transforms import functional

from bsbench.tasks.base import Shard
from bsbench.tasks.images import crop_and_flip
from bsbench.tasks.streaming import MAX_LISTED, Shuffle
from bsbench.tasks.text import PADDING, TextSplit, perplexity
from bsbench.training.objective import Objective
from bsbench.training.world import World


def test_crop_and_flip_equals_torchvision():
    generator = torch.Generator().manual_seed(0)
    moves = torch.tensor(list(np.ndindex(9, 9, 2)))
    images = torch.randint(256, (len(moves), 10, 12, 3), dtype=torch.uint8, generator=generator)
    for image, ours, (top, left, flip) in zip(
        images, crop_and_flip(images, moves), moves, strict=True
    ):
        expected = functional.crop(functional.pad(image.permute(2, 0, 1), 4), top, left, 10, 12)
        assert torch.equal(ours.permute(2, 0, 1), functional.hflip(expected) if flip else expected)


def test_shards_and_pieces_make_up_the_same_augmented_batches():
    split = task_of("dataset.augment=true dataset.limit_train=25").splits["train"]
    shards = [split.batches(7, Shard(rank, 3, pieces=2), seed=1) for rank in range(3)]
    for whole, *parts in zip(plain_batches(split, 7, seed=1), *shards, strict=True):
        assert len({len(part.pieces) for part in parts}) == 1
        pieces = [piece.data for part in parts for piece in part.pieces]
        torch.testing.assert_close(whole, tuple(map(torch.cat, zip(*pieces, strict=True))))


@pytest.mark.parametrize("size", range(1, 12))
def test_no_rank_has_an_empty_piece_and_every_example_weighs_one(size):
    weights = np.zeros(size)
    for rank in range(4):
        batch = Shard(rank, 4, pieces=2).batch(0, size, lambda places: places)
        for places, count in batch.pieces:
            assert count > 0
            weights[places] += 1 / batch.copies
    assert weights.tolist() == [1] * size


def test_digits_are_standardised_from_the_training_split():
    splits = task_of("dataset.val_fraction=0.25").splits
    assert [split.size for split in splits.values()] == [1078, 359, 360]
    [(inputs, _)] = plain_batches(splits["train"], 2000)
    assert [inputs.mean(), inputs.std()] == pytest.approx([0, 1], abs=1e-4)


@pytest.mark.parametrize("length", [2, 21, 100, 101, 103])
def test_every_token_is_predicted_once_from_the_one_before(length):
    seen = []
    for batch in TextSplit(torch.arange(length), window=3).batches(5, Shard()):
        [((inputs, targets), _)] = batch.pieces
        real = targets != PADDING
        assert batch.targets == real.sum()
        assert torch.equal(inputs.flatten()[real] + 1, targets[real])
        seen += targets[real].tolist()
    assert sorted(seen) == list(range(1, length))


def test_uniform_language_model_has_the_vocabularys_perplexity(toy_ptb):
    task = task_of(toy_ptb)
    objective = Objective(task, 0, World(task.device))
    nn.init.zeros_(objective.model.decoder.weight)
    assert objective.evaluate(task.splits["test"])["perplexity"] == pytest.approx(12)
    assert perplexity(1000) == np.inf


def test_an_order_too_long_to_list_is_still_a_random_permutation():
    places = np.arange(MAX_LISTED + 77)
    order = Shuffle(len(places), seed=3)[places]
    assert np.array_equal(np.sort(order), places)
    for other in places, np.roll(order, 1), Shuffle(len(places), seed=4)[places]:
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.005
    assert Shuffle(10**12, seed=0)[np.arange(1000)].mean() == pytest.approx(5e11, rel=0.1)
