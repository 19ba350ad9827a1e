/* Reads from an image what decides its memory: its size, and in PTX, its variables and each kernel's local arrays.
 * Nothing is checked, so any text is an image.
 */
#include "driver.h"

#include <ctype.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* More than any GPU has. Sizes stop here, so that sums of them cannot overflow. */
#define TOO_LARGE ((uint64_t)1 << 48)

struct fatbin_header {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t size;
};

struct token {
    const char *text;
    size_t length; /* 0 at the end */
};

static bool is_word(char letter) { return letter && (isalnum((unsigned char)letter) || strchr("._$%", letter)); }

/* A word or one other character, after any space and comments. */
static struct token next_token(const char **cursor) {
    const char *text = *cursor;
    for (;;) {
        if (isspace((unsigned char)*text)) text++;
        else if (!strncmp(text, "//", 2)) text = strchrnul(text, '\n');
        else if (!strncmp(text, "/*", 2) && strstr(text + 2, "*/")) text = strstr(text + 2, "*/") + 2;
        else break;
    }
    size_t length = *text != 0;
    while (is_word(*text) && is_word(text[length])) length++;
    *cursor = text + length;
    return (struct token){text, length};
}

static bool is(struct token token, const char *word) {
    return token.length == strlen(word) && !memcmp(token.text, word, token.length);
}

static uint64_t times(uint64_t size, uint64_t count) {
    return count && size > TOO_LARGE / count ? TOO_LARGE : size * count;
}

/* Reads what follows `.global` or `.local`, such as `.align 4 .v2 .f32 name[8][2]`, and returns its size. */
static uint64_t declaration(const char **cursor, struct token *name) {
    uint64_t size = 1;
    for (struct token token; (token = next_token(cursor)).length && !strchr(";=", *token.text);) {
        const char *text = token.text;
        if (*text == '[') size = times(size, strtoull(*cursor, NULL, 0));
        else if (*text == '.' && token.length > 2 && isdigit((unsigned char)text[2]))
            size = times(size, strtoull(text + 2, NULL, 10) / (text[1] == 'v' ? 1 : 8));
        else if (is_word(*text) && *text != '.' && !isdigit((unsigned char)*text)) *name = token;
    }
    return size;
}

static struct symbol *add_symbol(struct image *image, struct token name, bool is_kernel, uint64_t size) {
    struct symbol *symbol = calloc(1, sizeof *symbol + name.length + 1);
    *symbol = (struct symbol){image->symbols, is_kernel, size};
    memcpy(symbol->name, name.text, name.length);
    return image->symbols = symbol;
}

static struct image read_ptx(const char *text) {
    struct image image = {strlen(text), NULL};
    struct symbol *kernel = NULL;
    int parentheses = 0; /* a parameter may name the space that it points into */
    for (struct token token, before = {"", 0}, name; (token = next_token(&text)).length; before = token) {
        parentheses += is(token, "(") - is(token, ")");
        if (parentheses) continue;
        if (is(token, ".entry")) kernel = add_symbol(&image, next_token(&text), true, 0);
        else if (is(token, ".func")) kernel = NULL;
        else if (is(token, ".local") && kernel) {
            uint64_t size = declaration(&text, &name);
            kernel->size = MIN(kernel->size + size, TOO_LARGE);
        } else if (is(token, ".global") && !is(before, ".extern")) {
            name = token;
            uint64_t size = declaration(&text, &name);
            add_symbol(&image, name, false, size);
            image.size = MIN(image.size + size, TOO_LARGE);
        }
    }
    return image;
}

struct image image_read(const void *bytes) {
    if (!strncmp(bytes, "\x50\xed\x55\xba", 4)) {
        struct fatbin_header header;
        memcpy(&header, bytes, sizeof header);
        return (struct image){header.header_size + MIN(header.size, TOO_LARGE), NULL};
    }
    if (strncmp(bytes, ELFMAG, SELFMAG)) return read_ptx(bytes);
    Elf64_Ehdr header;
    memcpy(&header, bytes, sizeof header);
    uint64_t end = MAX(header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr),
                       header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr));
    return (struct image){MIN(end, TOO_LARGE), NULL};
}

CUresult image_read_file(const char *path, struct image *image) {
    REQUIRE(path, INVALID_VALUE);
    FILE *file = fopen(path, "rbe");
    REQUIRE(file, FILE_NOT_FOUND);
    long size = fseek(file, 0, SEEK_END) ? -1 : ftell(file);
    rewind(file);
    char *bytes = size < 0 ? NULL : calloc(1, size + sizeof(Elf64_Ehdr)); /* ends a text, and fills out a header */
    bool read = bytes && fread(bytes, 1, size, file) == (size_t)size;
    if (read) *image = image_read(bytes);
    free(bytes);
    fclose(file);
    return read ? SUCCESS : FILE_NOT_FOUND;
}

const struct symbol *image_find(const struct image *image, const char *name, bool is_kernel) {
    const struct symbol *symbol = image->symbols;
    while (symbol && (symbol->is_kernel != is_kernel || strcmp(symbol->name, name))) symbol = symbol->next;
    return symbol;
}

void image_free(struct image *image) {
    for (struct symbol *symbol; (symbol = image->symbols); free(symbol)) image->symbols = symbol->next;
}
