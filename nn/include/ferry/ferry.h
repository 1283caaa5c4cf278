// All of ferry.
#pragma once

#include <ferry/attention.h>
#include <ferry/autograd.h>
#include <ferry/checkpoint.h>
#include <ferry/comm.h>
#include <ferry/conv.h>
#include <ferry/create.h>
#include <ferry/data.h>
#include <ferry/files.h>
#include <ferry/grad_scaler.h>
#include <ferry/gradcheck.h>
#include <ferry/init.h>
#include <ferry/layers.h>
#include <ferry/losses.h>
#include <ferry/module.h>
#include <ferry/norms.h>
#include <ferry/ops.h>
#include <ferry/optim.h>
#include <ferry/pooling.h>
#include <ferry/precision.h>
#include <ferry/random.h>
#include <ferry/recompute.h>
#include <ferry/recurrent.h>
#include <ferry/schedule.h>
#include <ferry/sorting.h>
#include <ferry/tensor.h>
