"""GroupNorm (Wu and He, 2018) on images with their channels last. Memory bounds it.

    sweep, backwards   each thread sums 4 channels over its pixels, and the CTA adds its rows
    combine            a team adds a group's sums, and writes coefficients for its channels
    sweep, forwards    each element is a multiply-add or two, and the activation

So each sweep starts where the kernel before has ended, on pixels that are still in the L2. All sums
have a fixed order. They count from a pivot among the values, so a large mean loses nothing.
"""
