"""An `OnDisk` behaves like a flat tensor, and moves only the bytes that it is asked for."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, dtypes

from minitrain.offload.disk import File, OnDisk

ends = st.none() | st.integers(0, 14)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("offload")


def stored(values, folder):
    """Put the values behind three other bytes, without the code of this task."""
    file = File(folder)
    OnDisk(file, torch.empty(3, dtype=torch.uint8))
    tensor = OnDisk(file, values)
    file.write(tensor.offset, values)
    return tensor


def in_the_file(tensor):
    values = torch.empty(tensor.numel(), dtype=tensor.dtype)
    tensor.file.read(tensor.offset, values)
    return values


def test_places_1_and_2_of_four_numbers_are_read(folder):
    tensor = stored(torch.tensor([5.0, 6, 7, 8]), folder)
    assert tensor[1:3].tolist() == [6, 7], "places 1 and 2 of (5, 6, 7, 8)"


@given(dtypes, ends, ends)
def test_any_piece_of_a_matrix_is_read_flat_and_no_other_byte_is(folder, dtype, start, stop):
    if None not in (start, stop):
        start, stop = sorted([start, stop])
    values = torch.randn(3, 4).to(dtype)
    tensor, expected = stored(values, folder), values.flatten()[start:stop]
    assert_same_bits(tensor[start:stop], expected, what="the piece, and a flat tensor's")
    assert tensor.file.bytes_read == expected.nbytes, "the bytes read"


def test_each_read_comes_from_the_file_into_a_new_tensor(folder):
    tensor = stored(torch.ones(2), folder)
    first = tensor[:]
    tensor.file.write(tensor.offset, torch.tensor([2.0, 3]))
    assert tensor[:].tolist() == [2, 3], "a second read, after the file has changed"
    assert first.tolist() == [1, 1], "what the first read returned, after the second"


def test_a_piece_arrives_on_the_tensors_device(folder):
    tensor = stored(torch.ones(2), folder)
    tensor.read_to = torch.device("meta")  # it stands in for a GPU
    assert tensor[:].device == tensor.read_to, "the piece's device, and self.read_to"


def test_places_1_and_2_of_four_numbers_are_written(folder):
    tensor = stored(torch.tensor([5.0, 6, 7, 8]), folder)
    tensor[1:3] = torch.tensor([0.0, 1])
    assert in_the_file(tensor).tolist() == [5, 0, 1, 8], "the numbers in the file"


def test_a_read_after_a_write_comes_from_the_file_too(folder):
    tensor = stored(torch.zeros(2), folder)
    tensor[:] = torch.ones(2)
    assert tensor[:].tolist() == [1, 1], "what is read, and what was written"
    tensor.file.write(tensor.offset, torch.tensor([2.0, 3]))
    assert tensor[:].tolist() == [2, 3], "a second read, after the file has changed"


def test_writes_are_counted_and_reads_are_not(folder):
    tensor = stored(torch.zeros(4), folder)
    tensor[:2] = tensor[2:]
    tensor[2:] = torch.ones(2)
    assert tensor.writes == 2, "self.writes, after two writes and a read"


@given(dtypes, ends)
def test_any_piece_is_written_in_the_tensors_own_type_and_no_other_byte_is(folder, dtype, start):
    values = torch.randn(16).to(dtype)
    tensor, piece = stored(values, folder), slice(start, (start or 0) + 2)
    tensor[piece] = values[piece] = torch.randn(2)
    assert tensor.file.bytes_written - values.nbytes == 2 * dtype.itemsize, "the bytes written"
    assert_same_bits(in_the_file(tensor), values, what="the numbers in the file, and in a tensor")


def test_a_transposed_parameter_is_written_row_by_row(folder):
    tensor = stored(torch.zeros(2, 2), folder)
    tensor[:] = torch.tensor([[1.0, 2], [3, 4]], requires_grad=True).T
    assert in_the_file(tensor).tolist() == [1, 3, 2, 4], "the numbers in the file"


def test_a_factor_shows_in_every_read_and_does_not_touch_the_file(folder):
    tensor = stored(torch.tensor([2.0, 4]), folder)
    assert tensor.mul_(0.5) is tensor, "what mul_ returns, and self"
    assert tensor.file.bytes_read == 0, "the bytes that mul_ has read"
    assert tensor[:].tolist() == [1, 2], "(2, 4), read with a factor of 0.5"
    assert tensor[1:].tolist() == [2], "its last place, read a second time"
    assert tensor.file.bytes_written == 8, "the bytes written, and those of the first values"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_factors_round_as_two_multiplications_in_memory_do(folder, dtype):
    values, factors = torch.randn(100).to(dtype), [1 / 3, torch.tensor(0.7)]
    tensor = stored(values, folder)
    for factor in factors:
        tensor.mul_(factor)
        values.mul_(factor)
    assert_same_bits(tensor[:], values, what="the values after two factors, and Tensor.mul_'s")


def test_a_write_leaves_the_factors_for_the_pieces_that_are_still_to_be_read(folder):
    tensor = stored(torch.tensor([2.0, 4]), folder).mul_(0.5)
    tensor[:1] = torch.tensor([7.0])
    assert tensor[1:].tolist() == [2], "the place that was not written, read with its factor"
    assert in_the_file(tensor).tolist() == [7, 4], "the numbers in the file"


def test_each_read_goes_by_the_factors_that_its_own_tensor_has_by_then(folder):
    tensor, other = (stored(torch.tensor([8.0]), folder) for _ in range(2))
    seen = [tensor.mul_(0.5)[:].item() for _ in range(2)]
    assert seen == [4, 2], "an 8, read after each of two factors of 0.5"
    assert other[:].item() == 8, "another tensor's 8"
    tensor.factors.clear()
    assert tensor[:].item() == 8, "the first 8, once self.factors has been cleared"
