"""What a real run's checkpoints take, at the instants at which that is most."""

from contextlib import contextmanager
from unittest import mock

from functrain.checkpoint.catalog import Catalog


@contextmanager
def peak_disk():
    """A list with the number of checkpoints and their bytes, as each is published."""
    peaks, publish = [], Catalog.publish

    def measured(catalog, manifest, *arguments):
        publish(catalog, manifest, *arguments)
        folder = catalog.path(manifest.name).parent
        sizes = [each.stat().st_size for each in folder.rglob("*") if each.is_file()]
        peaks.append((len(list(folder.glob("step-*"))), sum(sizes)))

    with mock.patch.object(Catalog, "publish", measured):
        yield peaks
