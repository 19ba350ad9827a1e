OUT ?= ../../gpuslice/lib/mock
CFLAGS ?= -O2 -g
# The ABI dictates parameters that a mock has no use for.
FLAGS = -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -Wno-unused-parameter -fPIC -shared -fvisibility=hidden
# -Bsymbolic, as NVIDIA links: otherwise cuGetProcAddress would hand out a preloaded library's hooks by itself.
LINK = -Wl,-Bsymbolic,-z,defs,-z,nodelete,-soname,$(@F),--no-as-needed -l:libpthread.so.0
DEVICE = device.c timeline.c $(wildcard *.h) Makefile

all: $(OUT)/libcuda.so.1 $(OUT)/libnvidia-ml.so.1 $(OUT)/librecord.so

$(OUT)/libcuda.so.1: $(wildcard cuda_*.c) $(DEVICE)
$(OUT)/libnvidia-ml.so.1: $(wildcard nvml_*.c) $(DEVICE)
$(OUT)/librecord.so: record.c $(DEVICE)

# Renamed into place, since running processes have the old file mapped.
$(OUT)/lib%:
	@mkdir -p $(OUT)
	$(CC) $(FLAGS) $(CFLAGS) $(filter %.c,$^) -o $@.$$$$ $(LINK) && mv $@.$$$$ $@

.PHONY: all
