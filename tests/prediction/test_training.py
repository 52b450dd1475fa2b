import pytest

from topocomm.prediction.training import Bucket, Tensor, buckets, step_time, tensors_of


@pytest.mark.parametrize(
    ("name", "tensors", "parameters"),
    [
        ("ResNet-50", 161, 25_557_032),
        ("vgg16", 32, 138_357_544),
        ("inception_v3", 284, 23_834_568),
        ("alexnet", 16, 61_100_840),
        ("transformer", 148, 124_439_808),
    ],
)
def test_each_network_has_its_known_size(name, tensors, parameters):
    found = tensors_of(name, itemsize=1)
    assert (len(found), sum(tensor.nbytes for tensor in found)) == (tensors, parameters)


def test_buckets_fill_from_the_last_layer():
    found = buckets([Tensor(10, 2), Tensor(30, 0), Tensor(25, 1), Tensor(50, 1)], 50, overlap=True)
    assert [each.nbytes for each in found] == [50, 55, 10]
    assert [each.ready for each in found] == pytest.approx([1 / 2, 2 / 3, 1])


def test_communication_hides_behind_the_backward_pass_until_it_queues_up():
    each = [Bucket(1, 0.5), Bucket(1, 0.6), Bucket(1, 1)]
    assert step_time(each, 10, lambda _: 1) == (11, 3)
    assert step_time(each, 10, lambda _: 4) == (17, 12)
