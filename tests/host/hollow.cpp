// Built under the name of each vendor's library, to stand for a release that lacks what ferry calls.
