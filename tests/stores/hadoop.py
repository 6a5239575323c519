"""A local folder in the place of pyarrow's HDFS client."""

import os

from pyarrow import fs


def stand_in(**arguments):
    return fs.SubTreeFileSystem(os.environ["STAND_IN_HDFS"], fs.LocalFileSystem())


def install():
    fs.HadoopFileSystem = stand_in
