#pragma once

/// Marks the public API. The shared library exports nothing else.
#define FERRY_PUBLIC __attribute__((visibility("default")))
