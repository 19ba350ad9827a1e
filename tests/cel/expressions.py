"""Generates selectors: mostly well typed, rich in edge values, and now and then wrong on purpose.

In a form, `<int>` is an expression of that type. `<int:v>` is one that may use `v`, an int; `<bool:s>` one
that may use `s`, a string. `PORTABLE` has what every CEL shares; `KUBERNETES` adds the rest, but
keeps clear of two faults of 1.34: `==` fails if its right side is a sum of quantities, and its API server
panics on `[?x]` where x is not an optional.
"""

import random
import re

from tests.cel.corpus import expand


def _forms(text):
    return [form.strip() for form in re.split(r";;|\n", text) if form.strip()]


_LEAVES = {
    "bool": _forms("true ;; false ;; $a.cooled ;; has($a.index) ;; has($a.missing) ;; 'type' in $a"),
    "int": _forms("0 ;; 1 ;; 2 ;; 3 ;; (-1) ;; (-7) ;; 9223372036854775807 ;; $a.index ;; $a.least"),
    "uint": _forms("0u ;; 1u ;; 3u ;; 18446744073709551615u"),
    "double": _forms("0.0 ;; 0.5 ;; 3.0 ;; (-2.5) ;; 1e15"),
    "string": _forms(
        "'' ;; 'a' ;; 'A100' ;; '3' ;; ' a,b ' ;; 'gpu' ;; $a.type ;; $a.productName ;; device.driver"
    ),
    "ints": _forms("[1, 2, 3] ;; [3] ;; [0, -1, 0]"),
    "strings": _forms("['a', 'gpu'] ;; ['']"),
    "map": _forms("{'a': 1, 'gpu': 2} ;; {'3': 0}"),
    "optional": _forms("$a.?index ;; $a.?missing ;; $a[?'least'] ;; optional.of(2)"),
    "quantity": _forms("$c.memory ;; $c.power ;; quantity('80Gi') ;; quantity('1.5') ;; quantity('-2k')"),
    "semver": _forms("$a.cudaVersion ;; $a.firmware ;; semver('12.8.0') ;; semver('v2', true)"),
}
PORTABLE = {
    "bool": _forms("""
        (<bool> && <bool>) ;; (<bool> || <bool>) ;; (<bool> || <bool> && <bool>) ;; !(<bool>)
        (<bool> ? <bool> : <bool>) ;; (<bool> == <bool>) ;; (<int> == <int>) ;; (<int> != <int>)
        (<int> < <int>) ;; (<int> >= <int>) ;; (<uint> <= <uint>) ;; (<uint> == <uint>)
        (<double> > <double>)
        (dyn(<int>) == <double>) ;; (dyn(<uint>) > <int>) ;; (dyn(<string>) == <int>)
        (dyn(<bool>) != <int>)
        (<string> == <string>) ;; (<string> < <string>) ;; (<ints> == <ints>) ;; (<map> != <map>)
        (<int> in <ints>) ;; (<string> in <strings>) ;; (<string> in <map>) ;; has(<map>.a)
        <string>.contains(<string>) ;; <string>.startsWith(<string>) ;; <string>.endsWith(<string>)
        <string>.matches('^[a-z]+$') ;; <string>.matches('(?i)a1?0*') ;; <optional>.hasValue()
        <ints>.all(v, <bool:v>) ;; <ints>.exists(v, <bool:v>) ;; <ints>.exists_one(v, <bool:v>)
        <strings>.exists(s, <bool:s>) ;; <map>.all(s, <bool:s>) ;; cel.bind(v, <int>, <bool:v>)
    """),
    "int": _forms("""
        (<int> + <int>) ;; (<int> - <int>) ;; (<int> * <int>) ;; (<int> / <int>) ;; (<int> % <int>)
        (-<int>)
        (<bool> ? <int> : <int>) ;; size(<string>) ;; <ints>.size() ;; <ints>[<int>] ;; <map>[<string>]
        int(<uint>) ;; int(<double>) ;; int(<string>) ;; <string>.indexOf(<string>)
        <optional>.orValue(<int>)
        <optional>.value() ;; cel.bind(s, <string>, <int:s>) ;; <map>.a
    """),
    "uint": _forms(
        "(<uint> + <uint>) ;; (<uint> - <uint>) ;; (<uint> * <uint>) ;; (<uint> % <uint>) ;; uint(<int>)"
    ),
    "double": _forms("(<double> + <double>) ;; (<double> * <double>) ;; (<double> / 4.0) ;; double(<int>)"),
    "string": _forms("""
        (<string> + <string>) ;; string(<int>) ;; string(<bool>) ;; <string>.lowerAscii()
        <string>.upperAscii()
        <string>.trim() ;; <string>.replace('a', <string>) ;; <string>.substring(<int>) ;; <strings>[<int>]
        <string>.charAt(<int>) ;; (<bool> ? <string> : <string>)
    """),
    "ints": _forms("""
        [<int>] ;; [dyn(<int>), dyn(<int>)] ;; (<ints> + <ints>) ;; <ints>.map(v, <int:v>)
        <ints>.filter(v, <bool:v>) ;; <ints>.map(v, <bool:v>, <int:v>)
    """),
    "strings": _forms("[<string>] ;; <string>.split(',') ;; <ints>.map(v, <string:v>)"),
    "map": _forms("{<string>: <int>} ;; {'a': dyn(<int>), 'b': dyn(<int>)}"),
    "optional": _forms("""
        <map>[?<string>] ;; <map>.?a ;; <ints>[?<int>] ;; <optional>.or(<optional>) ;; optional.of(<int>)
        optional.ofNonZeroValue(<int>) ;; <optional>.optMap(v, <int:v>)
        <optional>.optFlatMap(v, <optional:v>)
    """),
}
_MORE = {
    "bool": _forms("""
        <quantity>.isGreaterThan(<quantity>) ;; (<quantity> == $c.memory) ;; <quantity>.isInteger()
        <semver>.isLessThan(<semver>) ;; (<semver> == <semver>) ;; (<semver> != <semver>)
        isSemver(<string>, true)
        isQuantity(<string>) ;; sets.contains(<ints>, <ints>) ;; sets.intersects(<strings>, <strings>)
        <ints>.isSorted() ;; <ints>.all(i, v, <bool:v>) ;; <map>.exists(s, v, <bool:v>)
        $a.exists(s, <bool:s>)
        (<int> < <double>) ;; (<optional> == <optional>) ;; <string>.matches(<string>)
        (<int> in [<int>, <int>])
    """),
    "int": _forms("""
        <ints>.sum() ;; <ints>.max() ;; <ints>.min() ;; <ints>.indexOf(<int>)
        <quantity>.compareTo(<quantity>)
        <quantity>.asInteger() ;; sign(<quantity>) ;; <semver>.major() ;; <semver>.compareTo(<semver>)
        <string>.indexOf(<string>, <int>) ;; <string>.lastIndexOf(<string>, <int>)
        <string>.lastIndexOf(<string>)
    """),
    "double": _forms("(<double> / <double>) ;; <quantity>.asApproximateFloat() ;; double(<string>)"),
    "string": _forms("""
        <string>.find('[0-9]+') ;; string(<double>) ;; <string>.substring(<int>, <int>)
        <strings>.join(<string>)
        <string>.replace(<string>, <string>, <int>) ;; '%s-%d'.format([<string>, <int>])
        strings.quote(<string>)
    """),
    "ints": _forms("[?optional.ofNonZeroValue(<int>)] ;; <ints>.transformList(i, v, <int:v>) ;; []"),
    "strings": _forms("<string>.findAll('[a-z]*') ;; <string>.split(<string>)"),
    "map": _forms("<map>.transformMap(s, v, <int:v>) ;; {?'a': optional.of(<int>)} ;; {}"),
    "optional": _forms("<ints>.first() ;; optional.none()"),
    "quantity": _forms("<quantity>.add(<quantity>) ;; <quantity>.sub(size(<string>)) ;; quantity(<string>)"),
    "semver": _forms("semver(<string>, true)"),
}
KUBERNETES = {kind: PORTABLE.get(kind, []) + _MORE.get(kind, []) for kind in _LEAVES}
_VARIABLES = {"v": "int", "s": "string"}


def generate(forms, seed, count):
    """Distinct selectors, the same for the same seed."""
    chance = random.Random(seed)

    def build(kind, depth, variables):
        # Go's CEL, which Kubernetes uses, is more lenient than others when a map or an optional is not one.
        if chance.random() < 0.02 and (forms is KUBERNETES or kind not in ("map", "optional")):
            return chance.choice(["$a.missing", "$a.type", "$a.index", "$a.cooled"])
        if chance.random() < 0.01 and forms is KUBERNETES:
            kind = chance.choice(sorted(forms))
        if depth == 0 or chance.random() < 0.2:
            own = [name for name in variables if _VARIABLES[name] == kind]
            return chance.choice(own if own and chance.random() < 0.6 else _LEAVES[kind])
        return re.sub(
            r"<([a-z]+)(?::([a-z]))?>",
            lambda hole: build(hole[1], depth - 1, variables + (hole[2] or "")),
            chance.choice(forms[kind]),
        )

    selectors = {}
    while len(selectors) < count:
        selectors[expand(build("bool", chance.randint(2, 4), ""))] = None
    return list(selectors)
