# Builds the shim into the Python package. To cross-build: make CC=aarch64-linux-gnu-gcc OUT=DIR
OUT ?= ../../gpuslice/lib
CFLAGS ?= -O2
FLAGS := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -fPIC -fvisibility=hidden -include glibc.h
# Before glibc 2.34 these two were libraries of their own.
LIBS := -Wl,--no-as-needed -l:libdl.so.2 -l:libpthread.so.0
SHARED := -shared -Wl,-Bsymbolic,-z,defs,-z,now,-z,nodelete,-z,noexecstack
SOURCES := $(filter-out exec.c token_cost.c,$(wildcard *.c)) entry.S
HEADERS := $(wildcard *.h *.inc)

# A running process may have the old file mapped, so it is replaced and never written over.
define link
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(FLAGS) $(1) $(LDFLAGS) -o $@.$$$$ $(LIBS) && mv $@.$$$$ $@
endef

all: $(OUT)/libgpuslice.so $(OUT)/libgpuslice-exec.so

$(OUT)/libgpuslice.so: $(SOURCES) $(HEADERS) Makefile
	$(call link,$(SHARED) $(SOURCES))

$(OUT)/libgpuslice-exec.so: exec.c glibc.h Makefile
	$(call link,$(SHARED) exec.c)

token-cost: ../../../build/token-cost

../../../build/token-cost: token_cost.c $(SOURCES) $(HEADERS) Makefile
	$(call link,token_cost.c $(SOURCES))

.PHONY: all token-cost
