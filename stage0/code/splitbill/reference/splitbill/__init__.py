from .errors import BillError, UnknownMember
from .group import Group
from .money import format_money, parse_money
from .settling import settle
from .shares import allocate, split_bill

__all__ = ["BillError", "Group", "UnknownMember", "allocate", "format_money", "parse_money", "settle", "split_bill"]
