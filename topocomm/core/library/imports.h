/* Reads and changes the addresses that the dynamic loader has given a loaded object for the functions that it imports. */
#pragma once

#include <link.h>
#include <stdbool.h>

typedef struct dl_phdr_info Object;

bool has_soname(const Object *object, const char *name);
bool holds_address(const Object *object, const void *address);

/* Gives the function to import instead, or null. `current` is null if the loader has yet to bind the name. */
typedef void *(*Substitute)(const char *name, void *current);
void substitute_imports(const Object *object, Substitute substitute);
