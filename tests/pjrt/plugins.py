"""The real CPU plugin, and programs to run on any plugin."""

import functools
import importlib
import pathlib

import xla_bridge as xb


def package_directory():
    return pathlib.Path(importlib.import_module("xla_plugins.xla_cpu_pjrt").__file__).parent


def cpu_plugin():
    return package_directory() / "xla_cpu_pjrt.so"


@functools.cache
def cpu_client():
    return xb.pjrt.Client(cpu_plugin(), options={"cpu_device_count": 3})


def address(buffer):
    """Where a loan of the buffer points."""
    return xb.export(buffer, copy=False).data_ptr


DOUBLE = """
func.func @main(%x: tensor<3x4xf32> {tf.aliasing_output = 0 : i32}) -> tensor<3x4xf32> {
  %y = stablehlo.add %x, %x : tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}"""

ADD_INTO_FIRST = """
func.func @main(%x: tensor<3x4xf32> {tf.aliasing_output = 0 : i32}, %y: tensor<3x4xf32>)
    -> tensor<3x4xf32> {
  %sum = stablehlo.add %x, %y : tensor<3x4xf32>
  return %sum : tensor<3x4xf32>
}"""

COLUMN_MAJOR = """
func.func @main(%x: tensor<3x4xf32>) -> (tensor<3x4xf32> {mhlo.layout_mode = "{0,1}"}) {
  return %x : tensor<3x4xf32>
}"""

# Returns its argument, which it reads only after about half a second of other work.
SLOW_COPY = """
func.func @main(%x: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %start = stablehlo.constant dense<0> : tensor<i32>
  %seed = stablehlo.constant dense<0.01> : tensor<512x512xf32>
  %loop:2 = stablehlo.while(%i = %start, %m = %seed) : tensor<i32>, tensor<512x512xf32>
  cond {
    %stop = stablehlo.constant dense<100> : tensor<i32>
    %more = stablehlo.compare LT, %i, %stop : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    %square = stablehlo.dot %m, %m
        : (tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
    %bounded = stablehlo.tanh %square : tensor<512x512xf32>
    stablehlo.return %next, %bounded : tensor<i32>, tensor<512x512xf32>
  }
  %corner = stablehlo.slice %loop#1 [0:3, 0:4] : (tensor<512x512xf32>) -> tensor<3x4xf32>
  %ones = stablehlo.sign %corner : tensor<3x4xf32>
  %y = stablehlo.multiply %x, %ones : tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}"""


@functools.cache
def compiled(program):
    return cpu_client().compile(program)
