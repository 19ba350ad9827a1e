/* What entry.S and the C files know of each other. */
#pragma once

#define STUB_SIZE 16
#define SPARE_ENTRIES 2048 /* For functions that are looked up. The driver has about 800. */

#ifndef __ASSEMBLER__
struct entry {
    void *_Atomic target;
    const char *_Atomic name;
};

/* First one for each symbol that we export, and then the spare ones. */
extern struct entry entries[], spare_entries[];
extern char stubs[][STUB_SIZE];

/* resolve.c. Where an exported symbol with no hook leads; NULL without a driver. */
void *next_definition(const char *symbol);
#endif
