/* What the debug printer says about one array, and how it saves one. */

#include "program.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PRINTED_ELEMENTS = 64 };

static word count_of(const value *tensor, const word *frame) {
    return bytes_of(tensor, frame) / tensor->port.element_bytes;
}

static bool is_bfloat16(const value *tensor) { return !strcmp(tensor->port.dtype, "bfloat16"); }

/* NumPy's letter: b, i, u or f. */
static char kind_of(const value *tensor) {
    return is_bfloat16(tensor) ? 'f' : tensor->port.dtype[0];
}

static long double from_half(uint64_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

/* A long double holds every value of every dtype. */
static long double element(const value *tensor, const word *frame, word at) {
    union {
        uint64_t bits;
        float single;
        double wide;
    } as = {0};
    word bytes = tensor->port.element_bytes, unused = 64 - 8 * bytes;
    memcpy(&as, (char *)frame[tensor->address] + at * bytes, bytes);
    if (kind_of(tensor) == 'i') return (int64_t)(as.bits << unused) >> unused;
    if (kind_of(tensor) != 'f') return as.bits;
    if (is_bfloat16(tensor)) as.bits <<= 16;
    else if (bytes == 2) return from_half(as.bits);
    return bytes == 8 ? as.wide : as.single;
}

/* With the fewest digits that tell it from its neighbours. */
static void print_number(const value *tensor, long double number) {
    char text[64];
    if (kind_of(tensor) == 'b') {
        fputs(number ? "True" : "False", stdout);
    } else if (isnan(number)) {
        fputs("nan", stdout);
    } else if (kind_of(tensor) != 'f' || (number == floorl(number) && fabsl(number) < 1e16)) {
        printf(kind_of(tensor) == 'f' ? "%.1Lf" : "%.0Lf", number);
    } else {
        for (int digits = 1; digits <= 17; digits++) {
            snprintf(text, sizeof text, "%.*Lg", digits, number);
            bool is_double = tensor->port.element_bytes == 8;
            if (number == (is_double ? strtod(text, NULL) : strtof(text, NULL))) break;
        }
        fputs(text, stdout);
    }
}

static void print_elements(const value *tensor, const word *frame, word axis, word *next) {
    if (axis == tensor->port.rank) {
        print_number(tensor, element(tensor, frame, (*next)++));
        return;
    }
    putchar('[');
    for (word step = 0; count_of(tensor, frame) && step < size_of(tensor, frame, axis); step++) {
        for (word line = axis + 1; step && line < tensor->port.rank; line++) putchar('\n');
        if (step) printf("%*s", axis + 1 == tensor->port.rank ? 1 : (int)axis + 1, "");
        print_elements(tensor, frame, axis + 1, next);
    }
    putchar(']');
}

void print_array(const value *tensor, const word *frame) {
    word count = count_of(tensor, frame), finite = 0, nans = 0, infinities[2] = {0, 0}, next = 0;
    long double mean = 0, squares = 0, least = INFINITY, most = -INFINITY;
    for (word at = 0; at < count; at++) {
        long double number = element(tensor, frame, at), gap = number - mean;
        if (isfinite(number)) {
            mean += gap / ++finite;
            squares += gap * (number - mean);
            least = fminl(least, number);
            most = fmaxl(most, number);
        } else {
            ++*(isnan(number) ? &nans : &infinities[number < 0]);
        }
    }
    if (count <= MAX_PRINTED_ELEMENTS) {
        print_elements(tensor, frame, 0, &next);
        putchar('\n');
    }
    printf("Number of elements:  %" PRId64 "\nSize:  [", count);
    for (word axis = 0; axis < tensor->port.rank; axis++)
        printf("%s%" PRId64, axis ? ", " : "", size_of(tensor, frame, axis));
    printf("]\nDtype:  %s\n", tensor->port.dtype);
    if (finite) {
        printf("Mean:  %.10Lg\nMin:  ", mean);
        print_number(tensor, least);
        printf("\nMax:  ");
        print_number(tensor, most);
        printf("\nStd:  %.10Lg\n", finite > 1 ? sqrtl(squares / (finite - 1)) : 0);
    }
    if (kind_of(tensor) == 'f')
        printf("NaN:  %" PRId64 "\n+Inf:  %" PRId64 "\n-Inf:  %" PRId64 "\n", nans, infinities[0],
               infinities[1]);
}

bool has_nan(const value *tensor, const word *frame) {
    for (word at = count_of(tensor, frame); at--;)
        if (isnan(element(tensor, frame, at))) return true;
    return false;
}

/* As a .npy file, with a bfloat16 as its bits. */
bool save_array(const value *tensor, const word *frame, const char *path) {
    enum { PREFIX_BYTES = 10, HEADER_BYTES = 1024 - PREFIX_BYTES };
    FILE *file = fopen(path, "wb");
    if (!file) return false;
    fprintf(file, "\x93NUMPY%c%c%c%c", 1, 0, HEADER_BYTES % 256, HEADER_BYTES / 256);
    int used = fprintf(file, "{'descr': '<%c%" PRId64 "', 'fortran_order': False, 'shape': (",
                       is_bfloat16(tensor) ? 'u' : kind_of(tensor), tensor->port.element_bytes);
    for (word axis = 0; axis < tensor->port.rank; axis++)
        used += fprintf(file, "%" PRId64 ", ", size_of(tensor, frame, axis));
    fprintf(file, "%-*s\n", HEADER_BYTES - used - 1, ")}");
    if (bytes_of(tensor, frame))
        fwrite((void *)frame[tensor->address], bytes_of(tensor, frame), 1, file);
    bool has_failed = ferror(file);
    return !fclose(file) && !has_failed;
}
