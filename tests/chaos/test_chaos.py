from tests.chaos.run import chaos


def test_every_batch_of_every_format_is_right_whatever_goes_wrong(tmp_path):
    found = chaos(tmp_path, rounds=1)
    assert found.pop("batches") > 500
    assert len(found) >= 6 and found["kill_job"]
