#define NAME portable
#define LANES 4
#define HAS_BF16 0
#include "variant.h"
