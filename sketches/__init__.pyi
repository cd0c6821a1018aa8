from .clustering.identity import Previous as Previous
from .clustering.result import Clustering as Clustering
from .coresets.coreset import Coreset as Coreset
from .sketch import Sketch as Sketch
from .summaries import Bico as Bico
from .summaries import MergeReduce as MergeReduce
from .summaries import Shindler as Shindler
from .table.table import SketchTable as SketchTable
