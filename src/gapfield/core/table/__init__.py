"""From raw cells to the numbers that methods take.

`training` turns a `RawTable` into a `Dataset`, and `binding` turns one into `Queries`. Both read
each column through its encoder in `encoders`, which applies the cell parsers in `parsing`.
"""
