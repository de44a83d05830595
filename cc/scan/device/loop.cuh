// All that a generated loop is built from. jaxgpu/_scan/kernel/emit.py writes the rest.
#pragma once

#include "scan/device/cluster_link.cuh"
#include "scan/device/fetched.cuh"
#include "scan/device/l2_link.cuh"
#include "scan/device/math.cuh"
#include "scan/device/multiplier.cuh"
#include "scan/device/reductions.cuh"
#include "scan/device/team.cuh"
